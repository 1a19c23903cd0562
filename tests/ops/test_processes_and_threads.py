"""What only a new process, a forked one or several threads can show."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from op_cases import ALL_OPS, DIFFERENTIABLE, outcome, sample
from support import Ops, assert_same_bits, gradients


def run_python(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr


def in_new_process(function):
    run_python(f"import {__name__}; {__name__}.{function.__name__}()")


def test_importing_the_ops_loads_no_compiler_and_no_model_library():
    run_python(
        "import sys, hybridattn\n"
        f"for name in {ALL_OPS}: getattr(hybridattn, name)\n"
        "loaded = sys.modules.keys() & {'numba', 'llvmlite', 'triton', 'jax', 'transformers'}\n"
        "assert not loaded, loaded"
    )


def run_every_op(lengths, cached):
    ops = Ops("cpu")
    for name in ALL_OPS:
        inputs = sample(name, lengths, cached=cached)
        results = outcome(ops, name, inputs)
        if name in DIFFERENTIABLE:
            gradients(getattr(ops, name), inputs, results)


def new_sizes_load_no_kernel():
    from hybridattn.backends.cpu.compiler import loaded_kernels

    run_every_op((1, 70), 15)
    warm = loaded_kernels()
    assert warm > 0
    for lengths, cached in [
        ((1, 1), 0),
        ((5, 1), 9000),
        ((3, 17), 0),
        ((1, 64), 1),
        ((1, 1025), 0),
        ((1, 5000), 0),
    ]:
        run_every_op(lengths, cached)
        assert loaded_kernels() == warm, f"{lengths} tokens behind {cached} loaded a new kernel"


def test_a_new_length_or_batch_size_compiles_nothing(cpu_kernels):
    in_new_process(new_sizes_load_no_kernel)


def busy_calls():
    return [(name, sample(name, [300, 1, 70], cached=600)) for name in ALL_OPS]


def first_calls_come_from_several_threads():
    torch.set_num_threads(2)
    calls = [call for call in busy_calls() for _ in range(4)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: outcome(Ops("cpu"), *call), calls))
    assert_same_bits(results, [outcome(Ops("cpu"), *call) for call in calls])


def test_several_python_threads_at_once(cpu_kernels):
    in_new_process(first_calls_come_from_several_threads)


def workers_fork_from_a_threaded_parent():
    torch.set_num_threads(2)
    calls = busy_calls()
    expected = [outcome(Ops("cpu"), *call) for call in calls]
    loader = torch.utils.data.DataLoader(
        calls,
        batch_size=None,
        collate_fn=lambda call: outcome(Ops("cpu"), *call),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert_same_bits(list(loader), expected)


def test_a_forked_data_loader_worker(cpu_kernels):
    in_new_process(workers_fork_from_a_threaded_parent)
