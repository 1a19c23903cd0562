"""Real vLLM against transformers. A start is slow, so each engine goes through every kind of step."""

import runpy
from pathlib import Path
from typing import NamedTuple

import checkpoints
import pytest
import torch
import transformers
from comparison import errors, generate
from host import engine

CHUNK = 96  # the most tokens in a step


class Case(NamedTuple):
    model: str
    layers: list[str]
    compiled: bool = False
    processes: int = 1


LATENT = ["Latent", "LatentPages"]
SPARSE = [*LATENT, "Pages"]
CASES = [
    Case("qwen3_5", ["QwenDelta"], compiled=True),
    Case("deepseek_v32", SPARSE, compiled=True),
    Case("deepseek_v3", LATENT, compiled=True),
    Case("qwen3_next", ["QwenDelta"]),
    Case("kimi_linear", ["KimiDelta", *LATENT], processes=2),  # vLLM never compiles this model.
    Case("glm_moe_dsa", SPARSE, processes=2),
    Case("qwen3_5", ["QwenDelta"], processes=2),
]


def random_prompts(*lengths):
    return [torch.randint(2, checkpoints.VOCAB, (length,)).tolist() for length in lengths]


def preemptions(llm):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")


def watch_steps(llm):
    """Returns a list that will receive each step's number of tokens for each request."""
    scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule

    def watched(*args, **options):
        step = schedule(*args, **options)
        steps.append(list(step.num_scheduled_tokens.values()))
        return step

    scheduler.schedule = watched
    return scheduler, steps


@pytest.mark.parametrize(
    ("name", "cache_dtype", "rows"),
    [("glm_moe_dsa", "fp8_ds_mla", {132, 656}), ("kimi_linear", "auto", {576})],
)
def test_bfloat16_and_fp8_caches(name, cache_dtype, rows, tmp_path, report):
    model = checkpoints.save(name, tmp_path)
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache_dtype, "enable_prefix_caching": False}
    with engine(tmp_path, enforce_eager=True, max_num_batched_tokens=CHUNK, max_num_seqs=4, **options) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert {layer.kv_cache.shape[2] for layer in layers if "Pages" in type(layer).__name__} == rows
        found = errors(model, generate(llm, random_prompts(30, 110, 3), 6))
    # Rounding changes some selections, and random weights make much of that. Unrelated tokens are 2 apart.
    report(f"median error of a log-probability {found.median():.1e}")
    assert found.median() < (0.4 if cache_dtype == "fp8_ds_mla" else 0.1)


def test_the_trained_checkpoint_chats_as_in_transformers(tmp_path, report):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "smollm_as_mla.py"))
    example["save_checkpoint"](tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
            "input_ids"
        ]
        for question in ("What is the capital of France?", "Name the three longest rivers of Europe, please.")
    ]
    with engine(tmp_path, enforce_eager=True, max_num_batched_tokens=32, max_num_seqs=2) as llm:
        results = generate(llm, prompts, 8)
    found = errors(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), results)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps the folders of its last runs.
    answer = tokenizer.decode(results[0].outputs[0].token_ids)
    report(f"{answer!r}, largest error of a log-probability {found.max():.1e}")
    assert "Paris" in answer and found.max() < 1e-3


@pytest.mark.parametrize(
    "case", CASES, ids=lambda c: f"{c.model}-{'compiled' if c.compiled else 'eager'}-tp{c.processes}"
)
def test_every_kind_of_step(case, tmp_path, report, monkeypatch):
    if case.model == "qwen3_next":  # It insists on counting its experts, which this host cannot run.
        counting = "vllm.model_executor.models.qwen3_next.Qwen3NextForCausalLM.set_moe_parameters"
        monkeypatch.setattr(counting, lambda model: setattr(model, "num_moe_layers", 0))
    if case.compiled:  # Otherwise vLLM would not compile the sparse models.
        monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")
    model = checkpoints.save(case.model, tmp_path)
    options = {"enforce_eager": not case.compiled, "tensor_parallel_size": case.processes}
    with engine(tmp_path, max_num_batched_tokens=CHUNK, max_num_seqs=4, **options) as llm:
        described = [(list(ours), compiled) for ours, compiled in llm.collective_rpc("describe")]
        assert described == [(case.layers, case.compiled)] * case.processes
        page = llm.llm_engine.vllm_config.cache_config.block_size
        scheduler, steps = watch_steps(llm)

        # A prompt of several chunks beside decoding requests. The last two inherit others' slots and pages.
        prompts = random_prompts(5, 40, page + 20, 2, 1, 1)
        results = generate(llm, prompts, 4)
        assert any(1 in step and max(step) > 1 for step in steps) and max(map(sum, steps)) == CHUNK

        again = generate(llm, [prompts[2][:page] + tail for tail in random_prompts(1, 9)], 3)
        assert [result.num_cached_tokens for result in again] == [page, page]

        # With pages for two short requests and little more, one must give way when they outgrow their first.
        pool, groups = scheduler.kv_cache_manager.block_pool, len(scheduler.kv_cache_config.kv_cache_groups)
        pool.get_new_blocks(pool.get_num_free_blocks() - (3 if groups == 1 else 2 * groups + 1))
        preempted = generate(llm, random_prompts(page - 2, page - 2), 8)
        assert preemptions(llm) > 0

    found = errors(model, [*results, *again, *preempted])
    report(f"{len(found)} tokens, largest error of a log-probability {found.max():.1e}")
    assert found.max() < 2e-4
