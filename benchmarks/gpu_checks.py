"""Runs the tests that need a card. As a pytest plug-in, it lets a run go on where the last one stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_LOG = "HYBRIDATTN_GPU_LOG"  # names a file with a line of JSON for each finished test

_DELTA_RULE = [
    "tests/ops/test_kda_gradients.py",
    "tests/ops/test_raw_gates_autograd.py",
    "tests/gpu/test_triton_delta_rule.py",
    "tests/gpu/test_real_widths.py",
]
_OWN = ["under_load", "attention_on_device", "wide_latents", "plans"]
TESTS = {
    "gradients": _DELTA_RULE,
    "suite": [
        *(f"tests/gpu/test_{name}.py" for name in _OWN),
        "tests/hf/test_hf_on_gpu.py",
        "tests/serving/test_cache_on_gpu.py",
        "tests/ops",
        "--ignore=tests/ops/test_scale.py",
    ],
    "offsets": ["tests/ops/test_scale.py"],
}


def outcomes_in(log):
    """Each test's latest outcome."""
    return dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {}


def run_tests(stage, log, workers, deadline, match=""):
    """Runs the stage's tests that have not passed yet. Returns pytest's status, or None if time ran out."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "gpu_checks", "--backend", "triton"]
    command += [*TESTS[stage], "-k", match, "-n", str(workers), "--maxschedchunk", "1"]
    path = os.pathsep.join([str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {_LOG: str(log), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)  # This command's own test may run in such a worker.
    tests = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        status = tests.wait(deadline - time.monotonic())
        return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(tests.pid, signal.SIGKILL)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Other dtypes come last: bfloat16 is what people run, and a card may be theirs only for a while."""
    known = outcomes_in(Path(os.environ[_LOG]))
    left = [item for item in items if known.get(item.nodeid, "failed") == "failed"]
    items[:] = sorted(left, key=lambda item: "float" in item.name.replace("bfloat16", ""))


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        with open(os.environ[_LOG], "a") as log:
            print(json.dumps([report.nodeid, report.outcome]), file=log)
        if report.failed:  # A run that is stopped prints no summary.
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
