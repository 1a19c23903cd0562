"""Chooses the back ends under test, and makes every run repeatable."""

import os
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


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Workers share one card."""
    yield
    torch.cuda.empty_cache()
