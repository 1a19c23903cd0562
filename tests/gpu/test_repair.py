"""The repair of Triton 3.6 reaches each of our kernels, and no other library's."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, current_thread
from unittest.mock import patch

import triton
import triton.language as tl
from ahead_of_time import in_compiling_process, meta

from hybridattn.backends.triton import repair
from hybridattn.backends.triton.launch import kernel


def fill(out, number: tl.constexpr):
    tl.store(out, number)


def repaired():
    function = triton.jit(fill)
    repair.repair(function)
    return function


def compile_fill(function, number=0):
    return function.warmup(meta(1), number, grid=(1,))


def cache_keys():
    return [compile_fill(function).hash for function in (triton.jit(fill), repaired(), kernel(fill))]


def compile_at_once():
    """The threads whose code is edited, where a third compiles a foreign kernel while two are in ours."""
    inside, edited = Barrier(3, timeout=60), []

    def edit(llvm_ir):
        edited.append(current_thread().name.split("_")[0])
        if edited[-1] == "ours":
            inside.wait()
            inside.wait()
        return llvm_ir

    ours = repaired()
    with (
        triton.knobs.compilation.scope(),
        patch.object(repair, "without_promises", edit),
        ThreadPoolExecutor(2, "ours") as pool,
    ):
        triton.knobs.compilation.always_compile = True
        jobs = [pool.submit(compile_fill, ours, number) for number in (1, 2)]
        inside.wait()
        compile_fill(triton.jit(fill), 3)
        inside.wait()
        assert all(job.result() for job in jobs)
        compile_fill(triton.jit(fill), 4)
    return edited


def test_it_drops_promises_from_integer_vectors_alone():
    before = "%2 = shl nuw nsw <2 x i32> %1, <i32 28, i32 1>\n%4 = shl nuw nsw i32 %3, 1"
    after = "%2 = shl <2 x i32> %1, <i32 28, i32 1>\n%4 = shl nuw nsw i32 %3, 1"
    assert repair.without_promises(before) == after


def test_code_that_was_compiled_without_it_is_not_reused():
    plain, with_repair, ours = in_compiling_process(80, cache_keys)
    assert plain != with_repair
    assert ours == (with_repair if triton.__version__.startswith("3.6.") else plain)


def test_threads_that_compile_at_once_keep_it_to_our_kernels():
    assert in_compiling_process(80, compile_at_once) == ["ours", "ours"]
