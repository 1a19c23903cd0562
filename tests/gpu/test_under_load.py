"""Every op at real widths on a real GPU: CUDA graphs, and races, which the interpreter cannot show."""

from functools import partial

import pytest
import torch
from support import (
    POOLS,
    WRITTEN,
    Ops,
    assert_same_bits,
    attention_inputs,
    bounds,
    conv_inputs,
    copy_of,
    gate_inputs,
    gradients,
    kda_inputs,
    merge_inputs,
    mla_inputs,
    norm_inputs,
    poisoned,
    pool_inputs,
    sparse_inputs,
    tensors_in,
    without,
)

import hybridattn

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("ops"),
]

DTYPE = torch.bfloat16
RUNS = 30
# New tokens of each sequence, when captured and when replayed: prefill and decode change places.
CAPTURED, REPLAYED = [1500, 3, 0, 17] + [1] * 60, [1] * 59 + [0, 16, 2, 1000, 503]
CACHED = 3000
KDA = {"heads": 32, "key_dim": 128, "value_dim": 128, "dtype": DTYPE}


def latent(make, heads, *sizes):
    keys = [CACHED + max(CAPTURED)] * len(CAPTURED)
    return make(CAPTURED, keys, *sizes, heads=heads, latent=512, rope=64, dtype=DTYPE, page_size=64)


def over_fp8_rows(inputs):
    rows = inputs["kv"].nan_to_num()
    kv = poisoned((*rows.shape[:2], hybridattn.fp8_row_bytes(512, 64)), torch.uint8)
    hybridattn.write_cache(kv, rows.flatten(0, 1), torch.arange(rows.shape[:2].numel()), backend="reference")
    return {**inputs, "kv": kv}


def expanded():
    keys = [max(CAPTURED)] * len(CAPTURED)
    return attention_inputs(CAPTURED, keys, heads=8, key_dim=128, rope=64, value_dim=128, dtype=DTYPE)


def indexed():
    inputs = latent(mla_inputs, 64)
    q, k = inputs["q"][..., :128], inputs["kv"][..., :128]
    layout = {name: inputs[name] for name in ("seq_lens", "page_table", "cu_seqlens")}
    return {"q": q, "k": k, "weights": torch.randn(q.shape[:3]), "topk": 2048, **layout}


def pooled(name, **options):
    return pool_inputs(name, CAPTURED, list(range(len(CAPTURED))), pool_size=len(CAPTURED), **options)


def written():
    rows, slots = torch.randn(sum(CAPTURED), 576, dtype=DTYPE), torch.randperm(64 * 64)[: sum(CAPTURED)]
    return {"cache": poisoned((64, 64, 656), torch.uint8), "rows": rows, "slots": slots}


# The first word of a case names its op.
CASES = {
    "kda": lambda: kda_inputs(CAPTURED, state=True, **KDA),
    "kda_summary": lambda: without(kda_inputs(CAPTURED, **KDA), "q"),
    "kda_update": lambda: pooled("kda_update", group=1, **KDA),
    "kda_gate": lambda: gate_inputs((1, sum(CAPTURED), 32, 128), dtype=DTYPE),
    "causal_conv1d": lambda: conv_inputs(CAPTURED, channels=4096, dtype=DTYPE, history=True),
    "causal_conv1d_update": lambda: pooled("causal_conv1d_update", channels=4096, dtype=DTYPE),
    "gated_rms_norm": lambda: norm_inputs((1, sum(CAPTURED), 32, 128), dtype=DTYPE),
    "attention": expanded,
    "mla 16 heads": lambda: latent(mla_inputs, 16),
    "mla 128 heads": lambda: latent(mla_inputs, 128),
    "sparse_mla 16 heads": lambda: latent(sparse_inputs, 16, 2048),
    "sparse_mla 64 heads": lambda: latent(sparse_inputs, 64, 2048),
    "sparse_mla FP8": lambda: over_fp8_rows(latent(sparse_inputs, 128, 2048)),
    "merge_attention": lambda: merge_inputs(4, (sum(CAPTURED), 16, 512), dtype=DTYPE),
    "index_topk": indexed,
    "write_cache": written,
}
DIFFERENTIABLE = [case for case in CASES if case not in (*POOLS, *WRITTEN, "index_topk")]


def op_of(case):
    return getattr(Ops("triton"), case.split()[0])


def outcome(case, inputs):
    """The op's results, and the argument that it writes, which starts as a copy."""
    changed = {WRITTEN[case]: copy_of(inputs[WRITTEN[case]])} if case in WRITTEN else {}
    return tensors_in((op_of(case)(**{**inputs, **changed}), changed))


def assert_repeats(run):
    first = run()
    for _ in range(RUNS - 1):
        assert_same_bits(run(), first)


@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_replays_on_new_lengths_and_values(case):
    """Capture also fails if an op waits for the GPU."""
    inputs, graph = CASES[case](), torch.cuda.CUDAGraph()
    before = outcome(case, inputs)
    with torch.cuda.graph(graph):
        captured = outcome(case, inputs)
    tensors_in(inputs)[1 if case == "write_cache" else 0].mul_(0.5)
    if inputs.get("cu_seqlens") is not None:
        inputs["cu_seqlens"].copy_(bounds(REPLAYED))
    if "seq_lens" in inputs:
        inputs["seq_lens"].copy_(torch.tensor(REPLAYED) + torch.randint(CACHED, (len(REPLAYED),)))
    graph.replay()
    assert_same_bits(captured, outcome(case, inputs))
    assert not all(map(torch.equal, captured, before))


@pytest.mark.parametrize("case", CASES)
def test_results_repeat_bit_for_bit(case):
    assert_repeats(partial(outcome, case, CASES[case]()))


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_deterministic_gradients_repeat_bit_for_bit(case):
    inputs = CASES[case]()
    seeds = [torch.randn_like(result) for result in outcome(case, inputs)]
    torch.use_deterministic_algorithms(True)
    try:
        assert_repeats(partial(gradients, op_of(case), inputs, seeds))
    finally:
        torch.use_deterministic_algorithms(False)
