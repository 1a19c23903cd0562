"""Times a case of `gpu_cases` after checking it, and compiles many cases side by side beforehand."""

import multiprocessing
import os
import time

import torch

OURS = "hybridattn"
PEER_SLACK = 10  # A peer whose error is this many times our tolerance computes something else.


def is_rehearsal():
    return os.environ["TRITON_INTERPRET"] == "1"


def device_and_dtype():
    """The interpreter has no bfloat16 products."""
    return (torch.device("cpu"), torch.float16) if is_rehearsal() else (torch.device("cuda"), torch.bfloat16)


def count_workers():
    """More processes than this would fill the memory of smaller cards."""
    gigabytes = 0 if is_rehearsal() else torch.cuda.get_device_properties().total_memory >> 30
    return min(len(os.sched_getaffinity(0)), gigabytes // 5)


def seconds(run, graphed=False):
    """The median time of a call, with a cold L2 cache."""
    if is_rehearsal():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    from triton.testing import do_bench

    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    return do_bench(run, return_mode="median") / 1e3


def measure_limits():
    """What PyTorch's own matrix product and copy reach on this card."""
    (device, dtype), side = device_and_dtype(), 64 if is_rehearsal() else 8192
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    source, target = torch.ones(2, 4 * side, side, device=device)
    return {
        "flops": 2 * side**3 / seconds(lambda: left @ right),
        "bandwidth": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
    }


def problem_of(build, shape):
    device, dtype = device_and_dtype()
    torch.manual_seed(0)
    with device:  # Left before timing, because it slows every PyTorch call.
        return build(dtype, **shape)


def measure(problem, library=OURS, timed=True):
    """One library's error and time, or why it has none."""
    try:
        with torch.compiler.set_stance("force_eager" if is_rehearsal() else "default"):
            run = problem.run if library == OURS else problem.peers[library]()
            error = problem.error(run())
            if not error <= problem.tolerance * (1 if library == OURS else PEER_SLACK):
                return {"error": error, "failure": f"wrong result, error {error:.2g}"}
            return {"error": error} | ({"seconds": seconds(run, problem.graphed)} if timed else {})
    except ModuleNotFoundError as missing:
        return {"failure": "not installed", "detail": str(missing)}
    except Exception as failure:  # Peers refuse most cards and shapes, each in its own way.
        return {"failure": type(failure).__name__, "detail": str(failure)}


def compile_case(build, shape):
    problem = problem_of(build, shape)
    for library in OURS, *problem.peers:
        measure(problem, library, timed=False)


def _run_and_release(function, *arguments):
    # A peer's autotuner must not save choices that it made on a busy card.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    function(*arguments)
    torch.cuda.empty_cache()


def compile_side_by_side(function, jobs, deadline):
    """Fills Triton's cache on disk. Whatever fails here fails again, and is reported, when it is timed."""
    if workers := min(count_workers(), len(jobs)):
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            work = pool.starmap_async(_run_and_release, [(function, *job) for job in jobs], chunksize=1)
            work.wait(0.75 * (deadline - time.monotonic()))
