"""A pytest plugin that compiles Triton kernels for a GPU, and runs their PTX on the CPU.

    pytest -p simulator --architecture 90 --backend triton tests/ops/test_kda_forward.py

Unlike Triton's interpreter, it sees what the compiler made of a kernel: its layouts, tensor-core
instructions, bfloat16 and Gluon. It fails a test that leaves a tensor's storage or races on shared memory.
It knows nothing of ptxas, of timing, or of races between blocks. `simulator.launch.simulated` runs it
outside pytest, and counts what each launch does.
"""

import os

import pytest


def pytest_load_initial_conftests():
    os.environ["TRITON_INTERPRET"] = "0"


def pytest_addoption(parser):
    parser.addoption("--architecture", type=int, choices=[80, 89, 90], default=90, help="the simulated sm_XX")


@pytest.fixture(autouse=True, scope="session")
def simulated_gpu(pytestconfig):
    from simulator.launch import simulated

    with simulated(pytestconfig.getoption("architecture")):
        yield
