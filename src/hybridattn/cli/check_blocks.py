"""Cases for `hybridattn check`: the CPU kernels for projections, MLPs, experts, norms, RoPE and streams."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.cli.check_cases import Case
from hybridattn.ops.activation.api import gated_activation
from hybridattn.ops.cross_entropy.api import cross_entropy
from hybridattn.ops.feed_forward.api import Matrices, Residual, mix_experts, mlp, train_experts
from hybridattn.ops.linear.api import joined_linear, linear, linear_per_head
from hybridattn.ops.low_rank.api import add_low_rank
from hybridattn.ops.rms_norm.api import Norm, rms_norm
from hybridattn.ops.rope.api import rotate
from hybridattn.ops.routing.api import Routing, Rule, route
from hybridattn.ops.streams import api as streams
from hybridattn.ops.streams import reference as exact_streams
from hybridattn.testing import blocks as exact
from hybridattn.testing.inputs import normal

_TOKENS, _WIDTH, _HIDDEN, _EXPERTS, _RANK = 75, 288, 208, 8, 12
# A few tokens make one pass over a weight, and more go through the register tile.
_VARIANTS = {"one token": 1, "": _TOKENS}


def block_cases(dtype: torch.dtype) -> list[Case]:
    torch.manual_seed(0)
    return [
        *_projection_cases(dtype),
        *_feed_forward_cases(dtype),
        *_small_cases(dtype),
        *_stream_cases(dtype),
    ]


def _weight(*shape: int, dtype: torch.dtype) -> Tensor:
    return (normal(*shape) / shape[-1] ** 0.5).to(dtype)


def _projection_cases(dtype: torch.dtype) -> list[Case]:
    x, weight = normal(1, _TOKENS, _WIDTH, dtype=dtype), _weight(_HIDDEN, _WIDTH, dtype=dtype)
    affine = {"weight": weight, "bias": normal(_HIDDEN, dtype=dtype)}
    per_head = {"x": x.unflatten(2, (3, -1)), "weight": _weight(3, _HIDDEN, _WIDTH // 3, dtype=dtype)}
    plain = linear, lambda x, weight, bias: F.linear(x, weight, bias)
    headed = linear_per_head, lambda x, weight: torch.einsum("bthi,hoi->btho", x, weight)
    joined = joined_linear, lambda x, weights: x @ torch.cat(weights).T
    return [
        *(Case("linear", {"x": x[:, :n], **affine}, name, functions=plain) for name, n in _VARIANTS.items()),
        Case("linear", per_head, "a weight for each head", functions=headed),
        Case("linear", {"x": x, "weights": [weight, weight[:5]]}, "joined", None, False, joined),
    ]


def _feed_forward_cases(dtype: torch.dtype) -> list[Case]:
    x, branch = normal(2, _TOKENS, _WIDTH, dtype=dtype)
    shapes = [(_HIDDEN, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN)]
    experts = Matrices(*(_weight(_EXPERTS, *shape, dtype=dtype) for shape in shapes))
    dense = Matrices(*(matrix[0] for matrix in experts))
    residual = Residual(branch, Norm(normal(_WIDTH, dtype=dtype) / 4, 1.0, 1e-6))
    logits = normal(_TOKENS, _EXPERTS, dtype=dtype)
    rule = Rule(3, False, True, 2.5, normal(_EXPERTS) / 10, groups=4, top_groups=2)

    def case(op: str, kernel: Callable[..., Any], variant: str = "", **inputs: Any) -> Case:
        return Case(op, inputs, variant, differentiable=False, functions=(kernel, getattr(exact, op)))

    def routing(tokens: int) -> Routing:
        shares, chosen = exact.route(logits[:tokens], rule)
        return Routing(shares.to(dtype), chosen)

    shares, chosen = routing(_TOKENS)
    trained = {"x": x, "gate_up": torch.cat(experts[:2], 1), "down": experts.down, "shares": shares}
    training = (
        lambda x, gate_up, down, shares: train_experts(x, gate_up, down, Routing(shares, chosen)),
        lambda x, gate_up, down, shares: exact.mix_experts(
            x, Matrices._make((*gate_up.chunk(2, 1), down)), Routing(shares, chosen)
        ),
    )
    return [
        *(case("mlp", mlp, name, x=x[:n], matrices=dense) for name, n in _VARIANTS.items()),
        case("mlp", mlp, "with its norm and residual", x=x, matrices=dense, residual=residual),
        *(
            case("mix_experts", mix_experts, name, x=x[:n], matrices=experts, routing=routing(n))
            for name, n in _VARIANTS.items()
        ),
        Case("train_experts", trained, functions=training),
        case("route", route, logits=logits, rule=rule),
    ]


def _small_cases(dtype: torch.dtype) -> list[Case]:
    x, other = normal(2, 1, _TOKENS, _WIDTH, dtype=dtype)
    down, up = _weight(_RANK, _WIDTH, dtype=torch.float32), _weight(_WIDTH, _RANK, dtype=torch.float32)
    adapted = {"base": other, "x": x, "down": down, "up": up, "scale": 2.0}
    normed = {"x": x, "norm": Norm(normal(_WIDTH, dtype=dtype), 1.0, 1e-6)}
    q, k = (each.unflatten(2, (3, -1)).transpose(1, 2) for each in (x, other))
    cos, sin = normal(2, 1, _TOKENS, 64, dtype=dtype)
    tables: dict[str, Any] = {"cos": cos, "sin": sin, "interleaved": False}  # They have no gradient.
    rotations = partial(rotate, **tables), partial(exact.rotate, **tables)
    labels = torch.randint(_WIDTH, [_TOKENS])
    losses = (
        partial(cross_entropy, labels=labels, ignored=-100),
        lambda logits: F.cross_entropy(logits, labels, reduction="none"),
    )
    return [
        Case("cross_entropy", {"logits": x[0]}, functions=losses),
        Case("add_low_rank", adapted, functions=(add_low_rank, exact.add_low_rank)),
        Case("gated_activation", {"gate": x, "up": other}, functions=(gated_activation, exact.gated_silu)),
        Case("rms_norm", normed, functions=(rms_norm, exact.rms_norm)),
        Case("rotate", {"q": q, "k": k}, functions=rotations),
    ]


def _stream_cases(dtype: torch.dtype) -> list[Case]:
    x, gates = normal(2, 1, _TOKENS, 4, _WIDTH, dtype=dtype)
    weight = _weight(24, 4 * _WIDTH, dtype=torch.float32)
    merged = {
        "streams": x,
        "connection": streams.Connection(weight, normal(24), normal(3), 1e-6, 1e-6, rounds=20),
    }
    merging = (
        streams.merge_streams,
        lambda **call: exact_streams.merge_streams(streams.Call(**call)),
    )
    gated, gating = {"streams": x, "gates": gates}, (streams.gated_mean, exact.gated_mean)
    return [
        Case("merge_streams", merged, differentiable=False, functions=merging),
        Case("gated_mean", gated, differentiable=False, functions=gating),
    ]
