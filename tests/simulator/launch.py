"""Runs the launches that Triton makes, and counts what they do."""

import struct
from contextlib import contextmanager
from functools import lru_cache

from simulator.block import run_block
from simulator.counts import scaled_up
from simulator.driver import SHARED_MEMORY, stand_in_gpu
from simulator.memory import GlobalMemory
from simulator.program import Program
from simulator.sampling import sample_blocks


@contextmanager
def simulated(architecture, *, sampled=False):
    """Runs Triton's launches on CPU tensors, and yields a list that gets the `Counts` of each.

    `sampled` launches may be of any size, but compute nothing. `TRITON_INTERPRET` must not be 1.
    """
    launches = []

    def launch(binary, blocks, arguments):
        assert binary.metadata.shared <= SHARED_MEMORY[architecture], f"{binary.name}: too much shared memory"
        parameters, tensors = _parameters(binary, arguments)
        launches.append(
            run_launch(_program_of(binary), binary.metadata, parameters, tensors, blocks, sampled)
        )

    with stand_in_gpu(architecture, launch):
        yield launches


def run_launch(program, metadata, parameters, tensors, blocks, sampled=False):
    memory = GlobalMemory(tensors, keeps_writes=not sampled)
    if sampled:
        ran = sample_blocks(program, metadata, parameters, memory, blocks)
    else:
        ran = [run_block(program, metadata, parameters, memory, n, blocks) for n in reversed(range(blocks))]
    return scaled_up(program, ran, blocks, memory.sizes)


@lru_cache(maxsize=32)
def _program_of(binary):
    return Program(binary.asm["ptx"])


def _parameters(binary, arguments):
    """The values of the PTX's parameters, and the tensors among them by name."""
    parameters, tensors = [], {}
    descriptors = iter(getattr(binary.metadata, "tensordesc_meta", None) or ())

    def add(name, kind, value):
        if isinstance(kind, tuple):
            for field, *pair in zip(getattr(kind, "_fields", range(len(kind))), kind, value, strict=True):
                add(f"{name}.{field}", *pair)
        elif kind.startswith("tensordesc"):
            parameters.extend([(value, next(descriptors)), *value.shape, *value.strides])
            tensors[name] = value.base
        elif kind.startswith("*"):
            parameters.append(value.data_ptr())
            tensors[name.removesuffix(".pointer")] = value
        elif kind != "constexpr":
            parameters.append(
                struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else int(value)
            )

    for (name, kind), value in zip(binary.src.signature.items(), arguments, strict=True):
        add(name, kind, value)
    return [*parameters, 0, 0], tensors  # The last two are Triton's own scratch buffers.
