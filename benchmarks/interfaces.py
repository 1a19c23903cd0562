"""What surrounds the kernels: start-up, the cost of a call, the layers' glue, and work items for 64 cores.

    python benchmarks/interfaces.py [start_up] [calls] [layers] [items]

Prints one JSON object, and saves the parts that it ran.
"""

import heapq
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import NamedTuple
from unittest import mock

import cases
import report
import torch
from limits import median_seconds
from tables import save_parts, this_machine

import hybridattn as ha
from hybridattn.backends.cpu import launch
from hybridattn.backends.cpu.launch import Kernel
from hybridattn.cache import HybridCache
from hybridattn.ops.linear.api import linear

FIRST_USE = """
import time, torch
start = time.perf_counter()
import hybridattn as ha
from hybridattn.ops.linear.api import linear
x, slots = torch.rand(1, 20, 2, 16), torch.arange(20)
rows = x[:, :, 0].clone()
ha.causal_conv1d(rows, torch.rand(16, 4))
ha.gated_rms_norm(ha.kda(x, x, x, ha.kda_gate(x, torch.zeros(2)), x[..., 0])[0], x)
ha.write_cache(rows, x[0, :, 1], slots)
ha.sparse_mla(x, rows, ha.index_topk(x, rows, x[..., 0], 4), scale=1, value_dim=8)
linear(rows[:, :4], rows[0])
print(time.perf_counter() - start)
"""
CORES = 64
HIDDEN = 2304


def start_up():
    """Seconds from after `import torch` until every forward kernel of a model has run."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        runs = [
            float(subprocess.check_output([sys.executable, "-c", FIRST_USE], env=environment))
            for _ in range(4)
        ]
    return {"compiling": runs[0], "later": sorted(runs[1:])[1]}


def call_costs():
    """Seconds for a decode call of each op, so small that its kernel has almost nothing to do."""
    x, weight, histories = torch.rand(1, 1, 16), torch.rand(16, 4), torch.rand(1, 3, 16)
    slots, row, head, a_log = torch.tensor([0]), x[0], x[None], torch.zeros(1)
    heads, keys, index_weights = torch.rand(1, 1, 2, 16), torch.rand(1, 4, 1, 16), torch.rand(1, 1, 1)
    indices, parts, lses = torch.tensor([[[0, 2]]]), torch.rand(2, 1, 1, 16), torch.rand(2, 1, 1)
    paged = {"page_table": torch.tensor([[0]]), "seq_lens": torch.tensor([3])}
    latent = {"scale": 1.0, "value_dim": 8}
    calls = {
        "kda_update": cases.kda_decode(heads=1, width=8).run,
        "kda_gate": lambda: ha.kda_gate(head, a_log),
        "causal_conv1d_update": lambda: ha.causal_conv1d_update(x, weight, histories, slots),
        "gated_rms_norm": lambda: ha.gated_rms_norm(head, head),
        "write_cache": lambda: ha.write_cache(histories, row, slots),
        "attention, flat": lambda: ha.attention(heads, keys, keys),
        "attention, paged": lambda: ha.attention(heads, keys, keys, **paged),
        "mla, flat": lambda: ha.mla(head, histories, **latent),
        "mla, paged": lambda: ha.mla(head, histories, **latent, **paged),
        "sparse_mla, paged": lambda: ha.sparse_mla(head, histories, indices, **latent, **paged),
        "index_topk, paged": lambda: ha.index_topk(head, histories, index_weights, 2, **paged),
        "merge_attention": lambda: ha.merge_attention(parts, lses),
        "linear": lambda matrix=histories[0]: linear(x, matrix),
    }
    with torch.no_grad():
        return {name: median_seconds(call) for name, call in calls.items()}


def _share_of_kernels(run):
    """The median time of a call, and the share of all those calls' time that was spent in kernels."""
    call_with_team, inside, whole = launch.call_with_team, [], []

    def timed(function, seconds, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    run()  # It may compile.
    with mock.patch.object(launch, "call_with_team", partial(timed, call_with_team, inside)):
        seconds = median_seconds(partial(timed, run, whole))
    return {"seconds": seconds, "kernels": sum(inside) / sum(whole)}


LAYERS = {
    "KDA": lambda: ha.nn.KimiDeltaAttention(HIDDEN, heads=20),
    "MLA": lambda: ha.nn.MultiHeadLatentAttention(HIDDEN, heads=20),
    "MLA with an indexer": lambda: ha.nn.MultiHeadLatentAttention(
        HIDDEN, heads=20, query_rank=768, indexer=ha.nn.IndexerConfig(heads=32, topk=512)
    ),
}


def _forward(layer, tokens, dtype=torch.float32):
    x, layer = torch.randn(1, tokens, HIDDEN).to(dtype), layer.to(dtype)
    return torch.no_grad()(lambda: layer(x))


def _cached_step(layer, sequences, tokens, dtype=torch.float32):
    """`tokens` more for each of `sequences`, which hold 1,500 between them."""
    cache = HybridCache([layer.cache_spec], pages=1024, page_size=64, max_sequences=sequences, dtype=dtype)
    x, layer = torch.randn(1, 1500, HIDDEN).to(dtype), layer.to(dtype)
    ids = [cache.add([]) for _ in range(sequences)]

    @torch.no_grad()
    def extend(counts):
        with cache.step({sequence: [0] * count for sequence, count in zip(ids, counts)}) as batch:
            layer(x[:, : sum(counts)], cache=batch.layer(0))

    extend(cases.uneven(1500, sequences).tolist())
    return lambda: extend([tokens] * sequences)


def _training_step(layer, tokens):
    x = torch.randn(1, tokens, HIDDEN)
    return lambda: layer(x).sum().backward()


def layer_costs():
    calls = {
        "Forward, 100 tokens": (_forward, 100),
        "Forward, 5,000 tokens": (_forward, 5000),
        "Forward, 1,500 tokens in bfloat16": (_forward, 1500, torch.bfloat16),
        "Cache, 1 token": (_cached_step, 1, 1),
        "Cache, 1 token in bfloat16": (_cached_step, 1, 1, torch.bfloat16),
        "Cache, 5 tokens": (_cached_step, 1, 5),
        "Cache, 1 token for each of 7 sequences": (_cached_step, 7, 1),
        "Cache, 1 token for each of 256 sequences": (_cached_step, 256, 1),
        "Training step, 100 tokens": (_training_step, 100),
        "Training step, 1,500 tokens": (_training_step, 1500),
    }
    return {
        call: {name: _share_of_kernels(set_up(make(), *sizes)) for name, make in LAYERS.items()}
        for call, (set_up, *sizes) in calls.items()
    }


def _balance(costs):
    """The items, and how busy the cores are if each takes the next item when it is free."""
    costs, finished = costs[costs > 0].tolist(), [0.0] * CORES
    for cost in costs:
        heapq.heapreplace(finished, finished[0] + cost)
    return {"items": len(costs), "busy": sum(costs) / CORES / max(finished)}


class KeyedItems(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    indices: torch.Tensor | None
    value_dim: int
    indexes: bool
    workers: int
    costs: torch.Tensor
    causal: bool = True
    block_size: int = 1
    every: int = 1


class DeltaItems(NamedTuple):
    v: torch.Tensor
    workers: int
    costs: torch.Tensor


def work_items():
    def shaped(*shape):
        return torch.zeros(()).expand(shape)

    def keyed(q, k, v=None, indices=None, value_dim=512, indexes=False):
        costs = torch.zeros(1 << 16)
        layout = ["page_table", "seq_lens", "cu_seqlens", "cu_seqlens_k", "positions", "seq_starts", "window"]
        absent = [*layout, "q_rope", "k_rope", "mask", "sinks", "scale", "lse", "unit_starts", "unfinished"]
        absent += [
            "recent_main",
            "recent_rope",
            "recent_window",
            "recent_page_table",
            "recent_seq_lens",
            "recent_cu_seqlens_k",
            "recent_seq_starts",
            "nothing",
        ]
        items = KeyedItems(q, k, v, indices, value_dim, indexes, CORES, costs)
        Kernel("cpu_items:keyed", KeyedItems, absent=absent)(items, size=0)
        return _balance(costs)

    def delta(tokens, heads):
        x, costs = shaped(1, tokens, heads, 128), torch.zeros(1 << 16)
        Kernel("cpu_items:delta", DeltaItems, absent=["cu_seqlens"])(DeltaItems(x, CORES, costs), size=0)
        return _balance(costs)

    cache, expanded = shaped(1, 8192, 1, 576), shaped(1, 4096, 16, 192)
    return {
        "KDA prefill, T=2048, H=32": delta(2048, 32),
        "KDA decode, H=32": delta(1, 32),
        "Expanded prefill, T=4096, H=16": keyed(expanded, expanded, expanded, value_dim=128),
        "MLA decode, H=16, S=8192": keyed(shaped(1, 1, 16, 576), cache),
        "MLA decode, H=128, S=8192": keyed(shaped(1, 1, 128, 576), cache),
        "Sparse prefill, 128 queries, H=64": keyed(
            shaped(1, 128, 64, 576), cache, None, shaped(1, 128, 2048)
        ),
        "Sparse decode, H=128": keyed(shaped(1, 1, 128, 576), cache, None, shaped(1, 1, 2048)),
        "Indexer prefill, 128 x 16384, H=64": keyed(
            shaped(1, 128, 64, 128), shaped(1, 16384, 1, 128), indexes=True
        ),
        "Indexer decode, S=16384, H=64": keyed(shaped(1, 1, 64, 128), shaped(1, 16384, 1, 128), indexes=True),
    }


if __name__ == "__main__":
    parts = {"start_up": start_up, "calls": call_costs, "layers": layer_costs, "items": work_items}
    found = {name: parts[name]() for name in sys.argv[1:] or parts}
    print(json.dumps(found, indent=1))
    save_parts("interfaces.json", found | {f"{name}_machine": this_machine() for name in found})
    report.rewrite_pages()
