"""A pytest plugin that compiles Triton kernels for a GPU, and runs their PTX on the CPU.

    pytest -p simulator --architecture 90 --backend triton tests/ops/test_kda_forward.py

Unlike Triton's interpreter, it sees what the compiler made of a kernel: its layouts, tensor-core
instructions, bfloat16 and Gluon. It fails a test that leaves a tensor's storage or races on shared memory.
It knows nothing of ptxas, of timing, or of races between blocks.
"""

import os
import struct
from functools import lru_cache

import pytest

from simulator.driver import SHARED_MEMORY, stand_in_gpu


def pytest_load_initial_conftests():
    os.environ["TRITON_INTERPRET"] = "0"


def pytest_addoption(parser):
    parser.addoption("--architecture", type=int, choices=[80, 89, 90], default=90, help="the simulated sm_XX")


@pytest.fixture(autouse=True, scope="session")
def simulated_gpu(pytestconfig):
    architecture = pytestconfig.getoption("architecture")

    def launch(binary, blocks, arguments):
        assert binary.metadata.shared <= SHARED_MEMORY[architecture], f"{binary.name}: too much shared memory"
        _launch(binary, blocks, arguments)

    with stand_in_gpu(architecture, launch):
        yield


@lru_cache(maxsize=32)
def _program_of(binary):
    from simulator.program import Program

    return Program(binary.asm["ptx"])


def _launch(binary, blocks, arguments):
    from simulator.block import run_block
    from simulator.memory import GlobalMemory

    parameters, tensors = [], []
    descriptors = iter(getattr(binary.metadata, "tensordesc_meta", None) or ())

    def add(kind, value):
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                add(*pair)
        elif kind.startswith("tensordesc"):
            parameters.extend([(value, next(descriptors)), *value.shape, *value.strides])
        elif kind.startswith("*"):
            parameters.append(value.data_ptr())
            tensors.append(value)
        elif kind != "constexpr":
            parameters.append(
                struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else int(value)
            )

    add(tuple(binary.src.signature.values()), arguments)
    parameters += [0, 0]  # Triton's own scratch buffers
    memory = GlobalMemory(tensors)
    for index in reversed(range(blocks)):
        run_block(_program_of(binary), binary.metadata, parameters, memory, index, blocks)
