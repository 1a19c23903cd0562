"""The GPU benchmark's own logic, rehearsed on tiny shapes."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest

import hybridattn

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")


@pytest.fixture
def rehearse(monkeypatch, tmp_path, capsys):
    def run(*arguments, commit="first"):
        output = tmp_path / "raw.json"
        monkeypatch.syspath_prepend(BENCHMARKS)
        for name in "FLA_FLASH_KDA", "FLA_FLASH_QLA":
            monkeypatch.setenv(name, "0")
        monkeypatch.setenv("COLUMNS", "200")
        options = ["--rehearse", "--output", str(output), "--commit", commit]
        monkeypatch.setattr(sys, "argv", ["gpu.py", *arguments, *options])
        status = runpy.run_path(str(BENCHMARKS / "gpu.py"))["main"]()
        return status, json.loads(output.read_text()), capsys.readouterr().out

    return run


def test_results_are_checked_timed_printed_and_saved(rehearse):
    status, saved, table = rehearse("speed", "--match", "decode|sparse|kda.*unbounded|gated|grouped")
    cases = saved["cases"]
    assert status == 0
    assert {name.split()[0] for name in cases} == {
        "kda",
        "gated_deltanet",
        "kda_decode",
        "mla_decode",
        "grouped",
        "grouped_decode",
        "sparse_prefill",
        "sparse_fp8_decode",
    }
    for name, row in cases.items():
        assert name in table
        assert row["runs"]["hybridattn"]["seconds"] > 0
    assert 0 < cases["mla_decode batch=1 heads=2 keys=64"]["runs"]["compiled PyTorch"]["error"] < 6e-3


def test_a_wrong_result_is_not_timed_and_fails_the_run(rehearse, monkeypatch):
    right = hybridattn.mla

    def wrong_on_triton(*inputs, backend=None, **options):
        return right(*inputs, backend=backend, **options) * (2 if backend == "triton" else 1)

    monkeypatch.setattr(hybridattn, "mla", wrong_on_triton)
    status, saved, table = rehearse("speed", "--match", "mla_decode")
    assert status == 1
    assert "wrong result" in table
    assert not any("seconds" in row["runs"]["hybridattn"] for row in saved["cases"].values())


def test_a_run_goes_on_where_it_stopped_but_not_on_another_commit(rehearse):
    status, stopped, _ = rehearse("speed", "--match", "norm", "--minutes", "1e-9")
    assert (status, stopped["stages"], stopped["cases"]) == (0, {"speed": "unfinished"}, {})
    finished = rehearse("speed", "--match", "norm")[1]
    assert finished["stages"] == {"speed": "passed"}
    assert rehearse("speed", "--match", "norm")[1]["cases"] == finished["cases"]
    assert rehearse("speed", "--match", "norm", commit="second")[1]["cases"] != finished["cases"]


def test_a_test_that_has_passed_is_not_run_again(rehearse, tmp_path):
    status, saved, _ = rehearse("gradients")
    log = (tmp_path / "raw.tests").read_text()
    assert (status, saved["tests"]) == (0, {"passed": len(log.splitlines())})
    assert rehearse("gradients")[0] == 0
    assert (tmp_path / "raw.tests").read_text() == log


def test_models_and_other_tiles_are_timed(rehearse):
    status, saved, _ = rehearse("models", "tiles", "--match", "grouped_decode batch=4")
    assert status == 0
    ((model,), (tiles,)) = saved["models"].values(), saved["tiles"].values()
    assert all(model[who][phase] > 0 for who in ("hybridattn", "stock") for phase in ("prompt", "decode"))
    assert sum("seconds" in run for run in tiles.values()) > 2
