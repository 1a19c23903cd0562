"""The CPU kernels of the rest of a model (MLPs, experts, norms, RoPE and routing) against float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_bits

from hybridattn.ops.feed_forward.api import Matrices, Residual, mix_experts, mlp
from hybridattn.ops.rms_norm.api import Norm, rms_norm
from hybridattn.ops.rope.api import rotate
from hybridattn.ops.routing.api import Routing, Rule, route

WIDTHS = [(64, 96), (48, 16), (37, 21), (288, 1120)]


def matrices(width, hidden, dtype, *experts):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return Matrices(*((torch.randn(*experts, *shape) / shape[1] ** 0.5).to(dtype) for shape in shapes))


def exact_mlp(x, gate, up, down):
    return (F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)) @ down.double().T


def exact_norm(x, norm):
    return F.rms_norm(x.double(), x.shape[-1:], norm.weight.double() + norm.offset, norm.eps)


@pytest.mark.parametrize("tokens", [(1,), (2, 3), (1, 13), (3, 9), (1, 600)])
@pytest.mark.parametrize(("width", "hidden"), WIDTHS)
def test_mlp(tokens, width, hidden, dtype):
    x, branch = torch.randn(2, *tokens, width).to(dtype)
    weights, norm = matrices(width, hidden, dtype), Norm(torch.randn(width).to(dtype), 1.0, 0.1)
    assert_close(mlp(x, weights), exact_mlp(x, *weights))
    joined = x.double() + branch
    assert_close(
        mlp(x, weights, Residual(branch, norm)), joined + exact_mlp(exact_norm(joined, norm), *weights)
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 3), (5, 4, 2), (70, 5, 2), (40, 150, 6), (700, 2, 2)]
)
@pytest.mark.parametrize(("width", "hidden"), WIDTHS[:3])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts(tokens, experts, top_k, width, hidden, transposed, dtype):
    x, weights = torch.randn(tokens, width).to(dtype), matrices(width, hidden, dtype, experts)
    if transposed:
        weights = Matrices(*(weight.mT.contiguous().mT for weight in weights))
    # Some tokens choose an expert twice, and some the one that stands for none.
    routing = Routing(torch.rand(tokens, top_k), torch.randint(experts + 1, (tokens, top_k)))
    expected = sum(
        exact_mlp(x, *(weight[expert] for weight in weights))
        * (routing.shares * (routing.experts == expert)).sum(1, keepdim=True)
        for expert in range(experts)
    )
    assert_close(mix_experts(x, weights, routing), expected)


@pytest.mark.parametrize("tokens", [2, 90])
def test_experts_keep_tokens_apart_and_their_bits_at_any_thread_count(tokens, dtype):
    x, weights = torch.randn(tokens, 64).to(dtype), matrices(64, 320, dtype, 6)
    routing, threads = route(torch.randn(tokens, 6), Rule(3, True, True)), torch.get_num_threads()
    clean = mix_experts(x, weights, routing)
    x[0] = torch.nan
    try:
        torch.set_num_threads(3)
        out = mix_experts(x, weights, routing)
    finally:
        torch.set_num_threads(threads)
    assert out[0].isnan().all()
    assert_same_bits(out[1:], clean[1:])


@pytest.mark.parametrize("expert", [-1, 5])
def test_an_expert_that_does_not_exist_is_refused(expert):
    routing = Routing(torch.ones(1, 1), torch.tensor([[expert]]))
    with pytest.raises(ValueError, match="there are 4"):
        mix_experts(torch.ones(1, 16), matrices(16, 16, torch.float32, 4), routing)


@pytest.mark.parametrize("shape", [(3, 7), (2, 300, 64), (2, 3, 5, 40), (1, 0, 8)])
def test_rms_norm(shape, dtype):
    x, norm = torch.randn(*shape[:-1], 2 * shape[-1]).to(dtype), Norm(torch.randn(shape[-1]), 1.0, 0.01)
    for view in (x[..., : shape[-1]], x[..., ::2].transpose(0, -2)):
        assert_close(rms_norm(view, norm), exact_norm(view, norm))


@pytest.mark.parametrize(("width", "turned"), [(64, 64), (256, 64), (10, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tables", [1, 3])
def test_rotate(width, turned, interleaved, tables, dtype):
    q, k = torch.randn(3, 11, 4, width).to(dtype).transpose(1, 2), torch.randn(3, 2, 11, width).to(dtype)
    cos, sin = torch.randn(2, tables, 11, turned).to(dtype)
    found = rotate(q, k, cos, sin, interleaved=interleaved)
    if interleaved:
        cos, sin = (table[..., : turned // 2].repeat(1, 1, 2) for table in (cos, sin))
    for x, out in zip((q.double(), k.double()), found):
        a, b = (x[..., :turned:2], x[..., 1:turned:2]) if interleaved else x[..., :turned].chunk(2, -1)
        expected = torch.cat([a, b], -1) * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]
        assert_close(out, torch.cat([expected, x[..., turned:]], -1))


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(7, 1, 1), (256, 8, 4), (12, 3, 2)])
def test_route(softmax, normalise, experts, groups, top_groups):
    logits, bias = torch.randn(40, experts) * 2, torch.randn(experts) / 10
    found = route(logits, Rule(5, softmax, normalise, 2.5, bias, groups, top_groups))
    scores = logits.double().softmax(1) if softmax else logits.double().sigmoid()
    merits = (scores + bias).view(40, groups, -1)
    ranks = merits.topk(2).values.sum(2).argsort(1, descending=True).argsort(1)
    chosen = merits.masked_fill(ranks[..., None] >= top_groups, -torch.inf).flatten(1).topk(5).indices
    shares = scores.gather(1, chosen)
    assert torch.equal(found.experts, chosen)
    assert_close(found.shares, 2.5 * (shares / shares.sum(1, keepdim=True) if normalise else shares))


def test_tied_or_undefined_scores_choose_the_lowest_experts():
    found = route(torch.tensor([[0.0] * 6, [torch.nan] * 6]), Rule(3, True, True))
    assert found.experts.tolist() == [[0, 1, 2]] * 2
    assert found.shares[1].isnan().all()
