"""The example, started the way its docstring says."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"
# Each rank forgets what came before its own tokens.
WITH_A_FAULT = f"""
import runpy
from hybridattn.distributed import recurrent
recurrent._resume = lambda call, shard, states, *rest: states
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def torchrun(script):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*launcher, *loopback, script], capture_output=True, text=True, env=environment, timeout=400
    )


def test_two_processes_match_one():
    finished = torchrun(EXAMPLE)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("matches one process") == 2


def test_a_mismatch_exits_non_zero(tmp_path):
    script = tmp_path / "faulty.py"
    script.write_text(WITH_A_FAULT)
    finished = torchrun(script)
    assert finished.returncode != 0
    assert "DIFFERS FROM one process" in finished.stdout
