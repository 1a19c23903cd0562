"""What only a new process, a forked one or several threads can show."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from op_cases import ALL_OPS, DIFFERENTIABLE, outcome, sample
from support import Ops, assert_same_bits, gradients

import hybridattn


def run_python(code, **settings):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings}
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


def count_threads_after_a_call():
    torch.set_num_threads(2)
    x = torch.empty(1, 64, 8, 64).normal_()  # PyTorch itself fills this on one thread.
    before = len(os.listdir("/proc/self/task"))
    hybridattn.gated_rms_norm(x, x)
    return len(os.listdir("/proc/self/task")) - before


def forked_children_get_the_threads_that_they_ask_for():
    for warm_up_threads in (1, 2):
        torch.set_num_threads(warm_up_threads)
        hybridattn.gated_rms_norm(*torch.randn(2, 1, 64, 8, 64))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(count_threads_after_a_call).get(60) == 1


def test_a_forked_child_runs_on_as_many_threads_as_it_asks_for(cpu_kernels):
    in_new_process(forked_children_get_the_threads_that_they_ask_for)


def test_kernels_use_the_openmp_runtime_that_is_preloaded(cpu_kernels, tmp_path):
    # Under another name, a copy of PyTorch's runtime is a second one, as Intel's would be.
    loaded = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    original = Path(next(path for path in loaded if "libgomp" in path))
    preloaded = tmp_path / "libother.so"
    preloaded.write_bytes(original.read_bytes().replace(b"libgomp", b"libxomp"))
    run_python(
        "import os, torch, hybridattn\n"
        "hybridattn.gated_rms_norm(*torch.ones(2, 1, 1, 1, 1))\n"
        "torch.set_num_threads(2)\n"
        "x = torch.ones(1, 512, 8, 64).exp()\n"
        "before = set(os.listdir('/proc/self/task'))\n"
        "hybridattn.gated_rms_norm(x, x)\n"
        "assert set(os.listdir('/proc/self/task')) <= before, 'the kernel started threads of its own'",
        LD_PRELOAD=str(preloaded),
    )
