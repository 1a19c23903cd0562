"""Times the Python of a decode call on the Triton path. It needs no GPU.

    python benchmarks/triton_calls.py            microseconds a call
    python benchmarks/triton_calls.py --count    function calls a call, which a busy machine does not change

Kernels are compiled for an H100 and never run. The time covers all from the public function to the entry of
Triton's launcher, with CPU tensors in place of CUDA ones. Their index values go unchecked, as on a GPU.
Each case takes turns among three cache lengths and batch sizes.
"""

import argparse
import cProfile
import sys
import timeit
from functools import partial
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import torch

import hybridattn
from hybridattn.ops.common.dispatch import Operator

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulator.driver import stand_in_gpu

SIZES = [(1, 40), (2, 50), (3, 64)]  # sequences, and pages for each
CALLS = 3000

short, wide, whole = (partial(torch.zeros, dtype=x) for x in (torch.bfloat16, torch.float32, torch.int32))


def paged(batch, pages):
    return {"page_table": whole(batch, pages), "seq_lens": whole(batch)}


def mla(batch, pages):
    return partial(
        hybridattn.mla, short(batch, 1, 16, 576), short(8, 64, 576), scale=0.1, **paged(batch, pages)
    )


def sparse_mla_fp8(batch, pages):
    q, cache = short(batch, 1, 16, 576), torch.zeros(8, 64, 656, dtype=torch.uint8)
    return partial(hybridattn.sparse_mla, q, cache, whole(batch, 1, 2048), scale=0.1, **paged(batch, pages))


def attention(batch, pages):
    k, v = short(8, 64, 2, 256), short(8, 64, 2, 256)
    return partial(hybridattn.attention, short(batch, 1, 8, 256), k, v, **paged(batch, pages))


def index_topk(batch, pages):
    q, k, weights = short(batch, 1, 64, 128), short(8, 64, 128), wide(batch, 1, 64)
    return partial(hybridattn.index_topk, q, k, weights, 2048, **paged(batch, pages))


def write_cache(batch, _):
    return partial(hybridattn.write_cache, short(8, 64, 576), short(batch, 576), whole(batch))


def kda_update(batch, _):
    q, k, v = (short(batch, 1, 32, 128) for _ in range(3))
    g, beta, states = wide(batch, 1, 32, 128), wide(batch, 1, 32), wide(4, 32, 128, 128)
    return partial(hybridattn.kda_update, q, k, v, g, beta, states, whole(batch), qk_l2norm=True)


def causal_conv1d_update(batch, _):
    x, weight, histories = short(batch, 1, 4096), short(4096, 4), short(4, 3, 4096)
    return partial(hybridattn.causal_conv1d_update, x, weight, histories, whole(batch))


def kda_gate(batch, _):
    return partial(hybridattn.kda_gate, short(batch, 1, 32, 128), wide(32), wide(32, 128))


def gated_rms_norm(batch, _):
    return partial(hybridattn.gated_rms_norm, short(batch, 1, 32, 128), short(batch, 1, 32, 128), short(128))


CASES = [
    mla,
    sparse_mla_fp8,
    attention,
    index_topk,
    write_cache,
    kda_update,
    causal_conv1d_update,
    kda_gate,
    gated_rms_norm,
]


def measure(case, count):
    calls = cycle([partial(case(*sizes), backend="triton") for sizes in SIZES])

    def step():
        next(calls)()

    timeit.timeit(step, number=2 * len(SIZES))  # compiles and plans
    if not count:
        return f"{min(timeit.repeat(step, number=CALLS, repeat=5)) / CALLS * 1e6:6.1f} us"
    with cProfile.Profile() as profile:
        timeit.timeit(step, number=30)
    return f"{sum(entry.callcount for entry in profile.getstats()) / 30:6.0f} calls"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", action="store_true")
    count = parser.parse_args().count
    with (
        torch.no_grad(),
        stand_in_gpu(90, lambda *_: None),
        patch.object(Operator, "_check", lambda *_: None),
    ):
        for case in CASES:
            print(f"{case.__name__:22}{measure(case, count)}", flush=True)


if __name__ == "__main__":
    main()
