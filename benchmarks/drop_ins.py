"""What each drop-in adds to our own call, on decode steps so small that the kernels have little to do.

    python benchmarks/drop_ins.py

Prints microseconds a call. The exit status is 1 if a drop-in adds more than 5.
"""

import argparse
import statistics
import sys
from timeit import timeit

import torch

import hybridattn as ha
from hybridattn.compat import fla, flash_mla

MOST_ADDED = 5.0


def delta_pairs():
    x, logits, state = torch.rand(1, 1, 2, 16), torch.rand(1, 1, 2), torch.rand(1, 2, 16, 16)
    a_log, bias, decay = torch.rand(2), torch.rand(2, 16), -torch.rand(1, 1, 2)
    flat_bias, start = bias.flatten(), {"initial_state": state, "output_final_state": True}
    fused = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}

    def own_kda():
        gate, beta = ha.RawGate(x, a_log, bias), ha.BetaLogits(logits)
        return ha.kda(x, x, x, gate, beta, initial_state=state, qk_l2norm=True)

    for rule in (fla.chunk_kda, fla.fused_recurrent_kda):
        yield (
            rule,
            lambda f=rule: f(x, x, x, x, logits, A_log=a_log, dt_bias=flat_bias, **start, **fused),
            own_kda,
        )
    for rule in (fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule):
        yield (
            rule,
            lambda f=rule: f(x, x, x, decay, beta=logits, **start),
            lambda: ha.kda(x, x, x, decay, logits, initial_state=state),
        )
    yield (
        fla.fused_kda_gate,
        lambda: [fla.fused_kda_gate(x, a_log, flat_bias)],
        lambda: [ha.kda_gate(x, a_log, bias)],
    )
    norm = fla.FusedRMSNormGated(16)
    yield (
        fla.FusedRMSNormGated,
        lambda: [norm(x, x)],
        lambda: [ha.gated_rms_norm(x, x, norm.weight, eps=1e-5, activation="silu")],
    )


def conv_pairs():
    conv, x, slots = fla.ShortConvolution(16, 4), torch.rand(1, 1, 16), torch.tensor([0])
    weight, cache, histories = conv.weight[:, 0], torch.zeros(1, 4, 16).mT, torch.zeros(1, 3, 16)
    yield (
        fla.causal_conv1d,
        lambda: fla.causal_conv1d(x, weight, activation="silu"),
        lambda: ha.causal_conv1d(x, weight),
    )
    yield (
        fla.ShortConvolution,
        lambda: conv(x, cache=cache),
        lambda: [ha.causal_conv1d_update(x, weight, histories, slots)],
    )


def attention_pairs():
    q, cache, indices = torch.rand(1, 1, 2, 32), torch.rand(1, 4, 1, 32), torch.tensor([[[0, 2]]])
    pages, lengths, rows, plan = (
        torch.tensor([[0]]),
        torch.tensor([3]),
        cache[:, :, 0],
        flash_mla.get_mla_metadata(),
    )
    options = {"scale": 32**-0.5, "value_dim": 16, "causal": False, "return_lse": True}
    decode, flat_q, flat_kv = flash_mla.flash_mla_with_kvcache, q[0], cache[0]
    one, four = torch.tensor([0, 1]), torch.tensor([0, 4])

    def own_sparse():
        return ha.sparse_mla(q, rows, indices, **options)

    yield (
        decode,
        lambda: decode(q, cache, pages, lengths, 16, *plan),
        lambda: ha.mla(q, rows, page_table=pages, seq_lens=lengths, **options),
    )
    yield (
        "the same with indices",
        lambda: decode(q, cache, None, None, 16, *plan, indices=indices),
        own_sparse,
    )
    prefill = flash_mla.flash_mla_sparse_fwd
    yield prefill, lambda: prefill(flat_q, flat_kv, indices, 32**-0.5, 16), own_sparse
    yield (
        flash_mla.flash_attn_varlen_func,
        lambda: flash_mla.flash_attn_varlen_func(flat_q, flat_kv, flat_kv, one, four, 1, 4),
        lambda: ha.attention(
            q, cache, cache, cu_seqlens=one, cu_seqlens_k=four, causal=False, return_lse=True
        ),
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=500, help="in each of the turns that the two take")
    calls, too_slow = parser.parse_args().calls, False
    print(f"{'Drop-in':34} {'Its us':>8} {'Own us':>8} {'Added':>8}")
    for name, drop_in, own in (*delta_pairs(), *conv_pairs(), *attention_pairs()):
        torch.testing.assert_close(drop_in()[0].flatten(), own()[0].flatten())
        turns = [[1e6 * timeit(call, number=calls) / calls for call in (drop_in, own)] for _ in range(21)]
        added = statistics.median(first - second for first, second in turns)
        its, owns = map(statistics.median, zip(*turns))
        print(f"{getattr(name, '__name__', name):34} {its:8.1f} {owns:8.1f} {added:8.1f}")
        too_slow |= added > MOST_ADDED
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
