"""The GPU benchmark's own logic, rehearsed on tiny shapes."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")


@pytest.fixture
def rehearse(monkeypatch, tmp_path, capsys):
    def run(match):
        output = tmp_path / "raw.json"
        monkeypatch.syspath_prepend(BENCHMARKS)
        monkeypatch.setenv("COLUMNS", "200")
        monkeypatch.setenv("FLA_FLASH_KDA", "0")
        monkeypatch.setattr(sys, "argv", ["gpu.py", "--rehearse", "--match", match, "--output", str(output)])
        status = runpy.run_path(str(BENCHMARKS / "gpu.py"))["main"]()
        return status, json.loads(output.read_text())["cases"], capsys.readouterr().out

    return run


def test_results_are_checked_timed_printed_and_saved(rehearse):
    status, cases, table = rehearse("decode|sparse|kda.*unbounded")
    assert status == 0
    assert {name.split()[0] for name in cases} == {
        "kda",
        "kda_decode",
        "mla_decode",
        "sparse_prefill",
        "sparse_fp8_decode",
    }
    for name, row in cases.items():
        assert name in table
        assert row["runs"]["hybridattn"]["seconds"] > 0
    assert 0 < cases["mla_decode batch=1 heads=2 keys=64"]["runs"]["compiled PyTorch"]["error"] < 6e-3


def test_a_wrong_result_is_not_timed_and_fails_the_run(rehearse, retune):
    from hybridattn.ops.attention.triton import forward as launcher

    retune(launcher, "_decode_in_waves", lambda job, *_: job.attended.out.zero_())
    status, cases, table = rehearse("mla_decode")
    assert status == 1
    assert "FAILED: wrong result" in table
    assert not any("seconds" in row["runs"]["hybridattn"] for row in cases.values())
