"""Context parallelism on two CPU processes with one thread each: bytes exchanged, and speed-up.

python benchmarks/context_parallel.py [--tokens 2048 8192] [--cases kda "kda layer"] [--json]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from tables import this_machine

import hybridattn
from hybridattn import distributed

RANKS = 2
HIDDEN, HEADS, WIDTH = 2304, 32, 128  # Kimi Linear.
LATENT, ROPE, TOPK = 512, 64, 256


def kda(tokens):
    q, k, v, raw = torch.randn(4, 1, tokens, HEADS, WIDTH)
    inputs = [q, k, v, -0.02 * raw.sigmoid(), torch.rand(1, tokens, HEADS)]
    return inputs, lambda ops, *inputs: ops.kda(*inputs, qk_l2norm=True)[0]


def kda_layer(tokens):
    """The op with the large projections, the convolution and the norm around it."""
    to_qkv, taps = torch.randn(3 * HEADS * WIDTH, HIDDEN) / 48, torch.randn(3 * HEADS * WIDTH, 4)
    to_hidden = torch.randn(HIDDEN, HEADS * WIDTH) / 64

    def run(ops, x, g, beta):
        q, k, v = ops.causal_conv1d(F.linear(x, to_qkv), taps)[0].unflatten(2, (3, HEADS, WIDTH)).unbind(2)
        out = ops.kda(q, k, v, g, beta, qk_l2norm=True)[0]
        return F.linear(hybridattn.gated_rms_norm(out, v).flatten(2), to_hidden)

    return [torch.randn(1, tokens, HIDDEN), *kda(tokens)[0][3:]], run


def mla(tokens):
    inputs = [torch.randn(1, tokens, 4, LATENT + ROPE), torch.randn(1, tokens, LATENT + ROPE)]
    return inputs, lambda ops, *inputs: ops.mla(*inputs, scale=0.07)


def sparse_mla(tokens):
    indices = (torch.rand(1, tokens, TOPK) * torch.arange(1, tokens + 1)[:, None]).int()
    inputs = [torch.randn(1, tokens, 16, LATENT + ROPE), torch.randn(1, tokens, LATENT + ROPE), indices]
    return inputs, lambda ops, *inputs: ops.sparse_mla(*inputs, scale=0.07)


CASES = {"kda": kda, "kda layer": kda_layer, "mla": mla, "sparse mla": sparse_mla}


def step(run, ops, inputs, backward):
    inputs = [x.detach().requires_grad_(backward and x.is_floating_point()) for x in inputs]
    out = run(ops, *inputs)
    if backward:
        out.backward(out.detach())
    return out.detach()


def result_and_bytes(work):
    """Counts what reaches this rank from the others."""
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatter,
    ):
        result = work()
    from_each = [call.args[1].nbytes for call in gather.call_args_list]
    from_each += [call.args[1].nbytes // RANKS for call in scatter.call_args_list]
    return result, sum(from_each) * (RANKS - 1)


def median_seconds(work, repeats):
    """Until the slowest rank is done."""
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        work()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(case, tokens, options):
    torch.manual_seed(0)
    inputs, run = CASES[case](tokens)
    sharded = partial(step, run, distributed, [distributed.shard(x) for x in inputs], options.backward)
    alone = partial(step, run, hybridattn, inputs, options.backward)
    out, received = result_and_bytes(sharded)
    expected = distributed.shard(alone())
    if not (out - expected).norm() <= 1e-4 * expected.norm():
        raise SystemExit(f"{case}: rank {dist.get_rank()} differs from one process")
    one = median_seconds(alone if dist.get_rank() == 0 else lambda: None, options.repeats)
    two = median_seconds(sharded, options.repeats)
    times = {"one_process_s": one, "two_processes_s": two, "speedup": one / two}
    return {"case": case, "tokens": tokens, "backward": options.backward, "bytes_received": received, **times}


def report(rows):
    table = Table("Case", "Tokens", "Bytes a rank receives", "One process", "Two processes", "Speed-up")
    for row in rows:
        times = (f"{1e3 * row[name]:.0f} ms" for name in ("one_process_s", "two_processes_s"))
        table.add_row(
            row["case"], f"{row['tokens']:,}", f"{row['bytes_received']:,}", *times, f"{row['speedup']:.2f}x"
        )
    Console().print(table)


def run_rank(rank, store, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    rows = [measure(case, tokens, options) for case in options.cases for tokens in options.tokens]
    dist.destroy_process_group()
    if rank == 0 and options.json:
        print(json.dumps([row | this_machine() for row in rows], indent=2))
    elif rank == 0:
        report(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--backward", action="store_true", help="time forward plus backward")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "store"), parser.parse_args()), nprocs=RANKS)
