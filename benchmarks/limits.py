"""Timing, and this machine's limits."""

import resource
import statistics
import time
from functools import cache
from typing import NamedTuple

import torch

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.backends.cpu.target import BF16_DOT, LANES, PANEL_VECTORS


class Job(NamedTuple):
    data: torch.Tensor
    steps: int
    special: bool


_ARITHMETIC, _MEMORY = Kernel("cpu_limits:arithmetic", Job), Kernel("cpu_limits:memory", Job)
_STEPS = 20_000


def _page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def median_seconds(run, budget=0.4):
    """The median time of a call, after a warm-up, over at least three calls (one if it takes seconds)."""
    start = time.perf_counter()
    run()
    least = 1 if time.perf_counter() - start > 2 else 3
    # The heap takes a few calls to stop growing, and until then they pay for page faults.
    for _ in range(8):
        faults = _page_faults()
        if time.perf_counter() - start > 4:
            break
        run()
        if _page_faults() - faults < 100 and time.perf_counter() - start > budget / 8:
            break
    times, start = [], time.perf_counter()
    while len(times) < least or time.perf_counter() - start < budget:
        before = time.perf_counter()
        run()
        times.append(time.perf_counter() - before)
    return statistics.median(times)


def median_ratio(run, other, pairs=9):
    """How many times as long `run` takes as `other`. In turns, both meet the same load on the host."""
    ratios = []
    for _ in range(pairs):
        start = time.perf_counter()
        other()
        middle = time.perf_counter()
        run()
        ratios.append((time.perf_counter() - middle) / (middle - start))
    return statistics.median(ratios)


def peak_flops(bfloat16=False, budget=0.06):
    """Without bfloat16 dot products, bfloat16 has the float32 limit."""
    numbers = torch.randn(1024)
    seconds = median_seconds(lambda: _ARITHMETIC(Job(numbers, _STEPS, bfloat16)), budget)
    multiply_adds = 16 * torch.get_num_threads() * _STEPS * 6 * PANEL_VECTORS * LANES
    return 2 * multiply_adds * (2 if bfloat16 and BF16_DOT else 1) / seconds


def pass_seconds(numbers, rewrite=False, budget=0.4):
    """The time to read a float32 tensor, or to rewrite it in place."""
    flat = numbers.view(-1)
    return median_seconds(lambda: _MEMORY(Job(flat, 0, rewrite)), budget)


@cache
def _past_the_caches():
    return torch.ones(1 << 28)


def bandwidth(budget=0.4):
    """Bytes read in a second, from a tensor far larger than the caches."""
    return _past_the_caches().nbytes / pass_seconds(_past_the_caches(), budget=budget)
