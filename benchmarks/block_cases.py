"""Benchmark problems for the rest of a model: projections, MLPs, experts, adapters, norms and so on."""

import torch
from problem import DTYPES, Problem, nbytes, randn

from hybridattn.ops.activation.api import gated_activation
from hybridattn.ops.feed_forward import api as feed_forward
from hybridattn.ops.linear.api import linear
from hybridattn.ops.low_rank.api import add_low_rank
from hybridattn.ops.rms_norm import api as norms
from hybridattn.ops.rope.api import rotate
from hybridattn.ops.routing.api import Rule, route
from hybridattn.ops.streams import api as streams
from hybridattn.ops.streams import reference as exact_streams
from hybridattn.testing import blocks as exact
from hybridattn.testing.accuracy import relative_error

_FEW_TOKENS = 64
_PAST_THE_CACHES = 200e6  # bytes


def _copies(tokens, weight_bytes):
    """A few tokens take several weights in turn, so that they find none of them in a cache."""
    return -int(-_PAST_THE_CACHES // weight_bytes) if tokens <= _FEW_TOKENS else 1


def projection(tokens=2048, inputs=2304, outputs=4096, dtype="f32"):
    x, count = (
        randn(1, tokens, inputs, dtype=dtype),
        _copies(tokens, inputs * outputs * DTYPES[dtype].itemsize),
    )
    weights = [randn(outputs, inputs, dtype=dtype) for _ in range(count)]
    return Problem(
        lambda: [linear(x, weight) for weight in weights][-1],
        lambda out: relative_error(out[:, -8:], x[:, -8:].double() @ weights[-1].double().T),
        2 * tokens * inputs * outputs * count,
        nbytes(*weights) + count * x.nbytes * (inputs + outputs) // inputs,
        {"x": x, "weight": weights[-1]},
        dtype == "bf16",
    )


def _matrices(width, hidden, dtype, *experts):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return feed_forward.Matrices(*(randn(*experts, *x, dtype=dtype).mul_(x[1] ** -0.5) for x in shapes))


def mlp(tokens=1500, width=1536, hidden=4480, dtype="f32"):
    x, count = (
        randn(1, tokens, width, dtype=dtype),
        _copies(tokens, 3 * width * hidden * DTYPES[dtype].itemsize),
    )
    layers = [_matrices(width, hidden, dtype) for _ in range(count)]
    return Problem(
        lambda: [feed_forward.mlp(x, matrices) for matrices in layers][-1],
        lambda out: relative_error(out[:, -8:], exact.mlp(x[:, -8:], layers[-1])),
        6 * tokens * width * hidden * count,
        count * nbytes(*layers[0], x, x),
        uses_bf16_dot=dtype == "bf16",
    )


def experts(tokens=1500, width=1536, hidden=640, count=48, topk=6, dtype="f32"):
    """A few tokens make several calls, which choose other experts. Only the chosen experts' weights count."""
    x, matrices = randn(tokens, width, dtype=dtype), _matrices(width, hidden, dtype, count)
    order, calls = torch.randperm(count), max(count // (tokens * topk), 1)
    shares, chosen = route(torch.randn(tokens, count // calls), Rule(topk, softmax=True, normalise=True))
    routings = [feed_forward.Routing(shares, order[chosen * calls + call]) for call in range(calls)]
    last = feed_forward.Routing(*(each[-2:] for each in routings[-1]))
    return Problem(
        lambda: [feed_forward.mix_experts(x, matrices, routing) for routing in routings][-1],
        lambda out: relative_error(out[-2:], exact.mix_experts(x[-2:], matrices, last)),
        6 * tokens * topk * width * hidden * calls,
        calls * (len(chosen.unique()) * nbytes(*matrices) // count + 2 * x.nbytes),
        uses_bf16_dot=dtype == "bf16",
    )


def adapter(tokens=3000, inputs=1536, outputs=2560, rank=24, dtype="f32"):
    """LoRA's update, added to a projection's result. Its matrices are float32, as PEFT keeps them."""
    base, x = (randn(1, tokens, width, dtype=dtype) for width in (outputs, inputs))
    down, up = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    return Problem(
        lambda: add_low_rank(base, x, down, up, 2.0),
        lambda out: relative_error(out[:, -8:], exact.add_low_rank(base[:, -8:], x[:, -8:], down, up, 2.0)),
        2 * tokens * rank * (inputs + outputs),
        nbytes(base, base, x, down, up),
        {"x": x, "down": down, "up": up},
        backward_traffic=nbytes(base, x, x),
    )


def activation(tokens=3000, width=4480, dtype="f32"):
    gate, up = randn(2, 1, tokens, width, dtype=dtype)
    return Problem(
        lambda: gated_activation(gate, up),
        lambda out: relative_error(out[:, -8:], exact.gated_silu(gate[:, -8:], up[:, -8:])),
        traffic=3 * gate.nbytes,
        inputs={"gate": gate, "up": up},
    )


def rms_norm(tokens=5000, width=2560, dtype="f32"):
    x, norm = randn(1, tokens, width, dtype=dtype), norms.Norm(randn(width, dtype=dtype), 0.0, 1e-6)
    return Problem(
        lambda: norms.rms_norm(x, norm),
        lambda out: relative_error(out[:, -8:], exact.rms_norm(x[:, -8:], norm)),
        traffic=2 * x.nbytes,
        inputs={"x": x, "weight": norm.weight},
    )


def rope(tokens=5000, heads=40, key_heads=4, width=128, turned=128, interleaved=False, dtype="f32"):
    q, k = (randn(1, tokens, count, width, dtype=dtype).transpose(1, 2) for count in (heads, key_heads))
    cos, sin = randn(2, 1, tokens, turned, dtype=dtype)

    def error(out):
        sample = (x[..., -8:, :] for x in (q, k, cos, sin))
        return relative_error(out[:, :, -8:], exact.rotate(*sample, interleaved=interleaved)[0])

    return Problem(
        lambda: rotate(q, k, cos, sin, interleaved=interleaved)[0],
        error,
        traffic=nbytes(q, q, k, k, cos, sin),
        inputs={"q": q},
        backward_traffic=2 * q.nbytes,
    )


def routing(tokens=5000, count=160, topk=6, groups=1, softmax=True):
    """Its limit is that of memory alone, though each logit also takes an exponential and comparisons."""
    logits = torch.randn(tokens, count)
    rule = Rule(topk, softmax, True, 2.5, torch.randn(count) / 100, groups, max(groups // 2, 1))

    def error(out):
        expected = exact.route(logits[-8:], rule)
        return relative_error(out.shares[-8:], expected.shares) + (
            not out.experts[-8:].equal(expected.experts)
        )

    return Problem(lambda: route(logits, rule), error, traffic=logits.nbytes + 12 * tokens * topk)


def merged_streams(tokens=1500, count=4, width=2560, dtype="f32"):
    x, logits = randn(1, tokens, count, width, dtype=dtype), sum(streams.part_sizes(count, 3))
    weight = torch.randn(logits, count * width) / (count * width) ** 0.5
    connection = streams.Connection(weight, torch.randn(logits), torch.ones(3), 1e-6, 1e-6, rounds=20)

    def error(out):
        expected = exact_streams.merge_streams(streams.Call(x[:, -8:], connection))
        return max(relative_error(ours[:, -8:], theirs) for ours, theirs in zip(out, expected))

    traffic = nbytes(x, x[:, :, 0], weight)
    return Problem(lambda: streams.merge_streams(x, connection), error, 2 * tokens * weight.numel(), traffic)


def gated_streams(tokens=1500, count=4, width=2560, dtype="f32"):
    x, gates = randn(2, 1, tokens, count, width, dtype=dtype)
    return Problem(
        lambda: streams.gated_mean(x, gates),
        lambda out: relative_error(out[:, -8:], exact.gated_mean(x[:, -8:], gates[:, -8:])),
        traffic=nbytes(x, gates, x[:, :, 0]),
    )


FAMILIES = [
    projection,
    mlp,
    experts,
    adapter,
    activation,
    rms_norm,
    rope,
    routing,
    merged_streams,
    gated_streams,
]
