"""Chooses the back ends under test, marks the slow tests, and makes every run repeatable."""

import inspect
import os
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import hybridattn

# An older release that is first on PYTHONPATH can be tested too: it finds `hybridattn.testing` in this tree.
if not Path(hybridattn.__file__).with_name("testing").exists():
    hybridattn.__path__.append(str(Path(__file__).parents[1] / "src" / "hybridattn"))

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_SLOW_PATHS = [
    Path(__file__).parent / path
    for path in ("gpu", "jax_interface", "cpu/test_kernel_cache.py", "cpu/test_targets.py")
]


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=["reference", "cpu", "triton"],
        help="run tests that take a back end on this one only (repeatable)",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize(
            "backend", metafunc.config.getoption("backend") or ["reference", "cpu", "triton"]
        )


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_slow(item):
            item.add_marker(pytest.mark.slow)


def _is_slow(item):
    """Whether a test interprets, simulates or compiles, or needs a downloaded model."""
    return (
        any(map(item.path.is_relative_to, _SLOW_PATHS))
        or (hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton")
        or any(name == "checkpoint" or name.startswith("compile") for name in item.fixturenames)
        or _calls_pytorchs_compiler(item.function)
    )


@cache
def _calls_pytorchs_compiler(function):
    return bool(re.search(r"torch\.(compile|export\.export|library\.opcheck)\(", inspect.getsource(function)))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def whole_team(monkeypatch):
    """A test that asks for seven threads must get them, however busy the machine is."""
    monkeypatch.setattr("hybridattn.backends.cpu.launch.team_size", torch.get_num_threads, raising=False)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Workers share one card."""
    yield
    torch.cuda.empty_cache()
