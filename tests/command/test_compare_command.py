"""`hybridattn compare`."""

import json
import os
import select
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import worker_faults
from command_support import TINY, assert_refused, compare, measure_here

import hybridattn
from hybridattn.cli import comparison, comparison_view, loading, measurement
from hybridattn.cli.isolation import run_isolated
from hybridattn.cli.job import CommandError, Job
from hybridattn.cli.presets import PRESETS

KINDS = {
    "kda-mla": {"KDA", "MLA"},
    "gated-deltanet": {"Gated DeltaNet"},
    "mla": {"MLA"},
    "dsa": {"DSA", "indexer"},
    "kda-dsa": {"KDA", "DSA", "indexer"},
    "qwen4": {"Gated DeltaNet", "sparse grouped-query", "indexer"},
    "minimax-m3": {"sparse grouped-query"},
    "deepseek-v4": {"CSA", "HCA"},
    "qwen3.5-0.8b": {"Gated DeltaNet"},
    "kimi-linear-moe": {"KDA", "MLA"},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("COLUMNS", "300")


@pytest.fixture
def compare_with(monkeypatch):
    def run(work, *arguments):
        monkeypatch.setattr(comparison, "compare", partial(comparison.compare, work=work))
        return compare(*arguments)

    return run


@pytest.mark.parametrize(("option", "text"), [("--help", "compare"), ("--version", hybridattn.__version__)])
def test_help_and_version_load_no_heavy_library(option, text):
    command = [sys.executable, "-X", "importtime", "-m", "hybridattn.cli", option]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert text in finished.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "transformers"}


def test_a_local_checkpoint_agrees(tmp_path, capsys):
    folder = tmp_path / "[bold]my :smile: model"
    config = transformers.DeepseekV3Config(**TINY, kv_lora_rank=32, q_lora_rank=16, initializer_range=0.1)
    transformers.DeepseekV3ForCausalLM(config).save_pretrained(folder)
    finished = compare(folder, "--tokens", 40, "--batch", 2, "--steps", 3, "--dtype", "float32", "--json")
    assert finished.exit_code == 0, finished.stderr
    result = json.loads(finished.stdout)
    assert (result["agree"], result["random_weights"], result["tokens"]) == (True, False, 40)
    # Equal bits would mean that both runs took the same path.
    assert all(0 < phase["relative_error"] < 1e-5 for phase in result["logits"].values())
    assert result["gain"]["decode"] == result["stock"]["decode_s"] / result["patched"]["decode_s"]
    assert "stock: timing prefill" in finished.stderr
    comparison_view.show(result)
    assert str(folder) in capsys.readouterr().out


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_agrees_when_narrowed(name, monkeypatch):
    narrow = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    narrow |= {"linear_num_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    narrow |= {"q_lora_rank": 32, "index_topk": 16, "vocab_size": 256, "moe_intermediate_size": 64}
    if name == "deepseek-v4":
        narrow |= {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 16}
    monkeypatch.setitem(PRESETS, name, PRESETS[name]._replace(config=PRESETS[name].config | narrow))
    monkeypatch.setattr(measurement, "_MOST_PREFILLS", 1)
    job = Job(name, tokens=40, steps=2, dtype="float32", tolerance=2e-5)
    stock, patched = (measure_here(job, side) for side in (False, True))
    result = comparison.summarise(job, stock, patched)
    assert result["agree"] and result["random_weights"]
    assert {layer["kind"] for layer in result["layers"] if layer["patched"]} >= KINDS[name]
    assert not any(layer["patched"] for layer in stock["setup"]["layers"])


@pytest.mark.parametrize(
    "work",
    [
        worker_faults.stock_is_killed,
        worker_faults.stock_is_refused_memory,
        worker_faults.stock_outgrows_the_limit,
    ],
)
def test_stock_out_of_memory_still_reports_the_patched_run(compare_with, work):
    finished = compare_with(work, "--max-memory", 0.2)
    assert finished.exit_code == 0
    for text in ("RANDOM WEIGHTS", "Stock ran out of memory", "not compared", "1.00 s, 1,024 tok/s"):
        assert text in finished.stdout


def test_running_out_of_memory_in_a_later_step_keeps_the_earlier_result(compare_with):
    finished = compare_with(worker_faults.stock_runs_out_after_a_result, "--json")
    assert json.loads(finished.stdout)["agree"] is True
    assert "stock: left out the last step" in finished.stderr


def test_stock_gets_its_faster_attention_in_each_phase(tmp_path, monkeypatch):
    config = transformers.DeepseekV3Config(**TINY, kv_lora_rank=32, q_lora_rank=16)
    transformers.DeepseekV3ForCausalLM(config).save_pretrained(tmp_path)
    seconds = {"sdpa": {"prefill_s": 3, "decode_s": 1}, "eager": {"prefill_s": 2, "decode_s": 4}}
    time = measurement._time
    monkeypatch.setattr(
        measurement,
        "_time",
        lambda model, *rest: time(model, *rest) | seconds[model.config._attn_implementation],
    )
    stock = measure_here(Job(str(tmp_path), tokens=4, steps=1, dtype="bfloat16"), patched=False)
    assert (stock["prefill_s"], stock["decode_s"]) == (2, 1)
    assert stock["attention"] == {"prefill": "eager", "decode": "sdpa"}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_worker_ends_with_the_command(ending):
    script = (
        "import worker_faults; from hybridattn.cli import isolation, job; "
        "isolation.run_isolated(worker_faults.sleeps, job.Job(''), True, print)"
    )
    command = [sys.executable, "-u", "-c", script]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as process:
        worker = os.pidfd_open(int(process.stdout.readline()))
        process.send_signal(ending)
    ended, _, _ = select.select([worker], [], [], 20)
    os.close(worker)
    assert ended


@pytest.mark.parametrize("work", [worker_faults.decode_is_wrong, worker_faults.decode_is_nan])
def test_disagreement_exits_non_zero(compare_with, work, capfd):
    finished = compare_with(work, "--json")
    result = json.loads(finished.stdout)
    assert (finished.exit_code, result["agree"]) == (1, False)
    assert capfd.readouterr().out == ""
    comparison_view.show(result)
    assert "DISAGREE" in capfd.readouterr().out


def test_the_tolerance_can_be_set(compare_with):
    assert compare_with(worker_faults.decode_is_wrong, "--tolerance", 0.02).exit_code == 0


@pytest.mark.parametrize(
    ("work", "options", "message"),
    [
        (worker_faults.crashes, [], "the patched run crashed with exit code 3"),
        (worker_faults.raises, [], "the patched run failed with KeyError"),
        (worker_faults.stock_is_killed, ["--max-memory", 0], "the patched run is out of memory"),
    ],
)
def test_a_failed_run_is_one_line(compare_with, work, options, message):
    assert_refused(compare_with(work, *options), message)


def test_a_missing_model_is_one_line():
    assert_refused(compare("no-such/[model]"), "no-such/[model] is no folder and no preset")


@pytest.mark.parametrize("name", ["./absent", "/absent/model", "~/absent", "../absent", "absent/", "a/b/c"])
def test_a_missing_folder_is_called_that(name):
    assert_refused(compare(name), f"the folder {name} does not exist")


def test_a_file_is_not_taken_for_a_model():
    assert_refused(compare(__file__), "is a file; name the folder")


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(compare(), "pip install 'hybridattn[hf]'")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "cannot read a model's config"),
        (transformers.MambaConfig(**TINY), "not supported: MambaForCausalLM has nothing to patch"),
        (transformers.ViTConfig(), "no causal language model"),
        (transformers.DeepseekV3Config(**TINY), "cannot load the weights"),
    ],
)
def test_unusable_folders_say_why(tmp_path, config, message):
    if config is not None:
        config.save_pretrained(tmp_path)
    with pytest.raises(CommandError, match=message):
        loading.load_model(str(tmp_path), torch.float32, torch.device("cpu"))


def test_a_missing_device_is_named():
    with pytest.raises(CommandError, match="'cuda:99' is not available"):
        loading.choose_device("cuda:99")


@pytest.mark.parametrize(("allocator", "kept"), [("fair", 1), ("default", 0)])
def test_only_the_fair_allocator_keeps_freed_memory_and_the_peak_is_the_workers_own(allocator, kept):
    result = run_isolated(worker_faults.frees_a_large_block, Job("", allocator=allocator), False, print)
    assert result["kept"] == pytest.approx(kept, abs=0.1)
    assert 100e6 < result["peak"] < 200e6
