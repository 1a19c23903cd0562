"""The CPU kernels of the rest of a model (MLPs, experts, norms, RoPE and routing) against float64."""

import pytest
import torch
from support import assert_close, assert_same_bits

from hybridattn.ops.feed_forward.api import Matrices, Residual, mix_experts, mlp
from hybridattn.ops.rms_norm.api import Norm, rms_norm
from hybridattn.ops.rope.api import rotate
from hybridattn.ops.routing.api import Routing, Rule, route
from hybridattn.testing import blocks as exact

WIDTHS = [(64, 96), (48, 16), (37, 21), (288, 1120)]


def matrices(width, hidden, dtype, *experts):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return Matrices(*((torch.randn(*experts, *shape) / shape[1] ** 0.5).to(dtype) for shape in shapes))


@pytest.mark.parametrize("tokens", [(1,), (2, 3), (1, 13), (3, 9), (1, 600)])
@pytest.mark.parametrize(("width", "hidden"), WIDTHS)
def test_mlp(tokens, width, hidden, dtype):
    x, branch = torch.randn(2, *tokens, width).to(dtype)
    weights, norm = matrices(width, hidden, dtype), Norm(torch.randn(width).to(dtype), 1.0, 0.1)
    for residual in (None, Residual(branch, norm)):
        assert_close(mlp(x, weights, residual), exact.mlp(x, weights, residual))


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
    assert_close(mix_experts(x, weights, routing), exact.mix_experts(x, weights, routing))


@pytest.mark.parametrize("tokens", [2, 20, 90])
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


@pytest.mark.parametrize("shape", [(3, 7), (2, 300, 64), (2, 3, 5, 40), (5, 48), (1, 0, 8)])
def test_rms_norm(shape, dtype):
    x, norm = torch.randn(*shape[:-1], 2 * shape[-1]).to(dtype), Norm(torch.randn(shape[-1]), 1.0, 0.01)
    for view in (x[..., : shape[-1]], x[..., ::2].transpose(0, -2)):
        assert_close(rms_norm(view, norm), exact.rms_norm(view, norm))


@pytest.mark.parametrize("shape", [(1, 1, 4), (700, 3, 40), (2, 9, 2, 64)])
def test_each_group_of_a_norm_has_its_own_weight(shape, dtype):
    x, norm = torch.randn(shape).to(dtype), Norm(torch.randn(shape[-2:]), 1.0, 0.01)
    assert_close(rms_norm(x, norm), exact.rms_norm(x, norm))


@pytest.mark.parametrize(("width", "turned"), [(64, 64), (128, 128), (256, 64), (10, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tables", [1, 3])
def test_rotate(width, turned, interleaved, tables, dtype):
    q, k = torch.randn(3, 11, 4, width).to(dtype).transpose(1, 2), torch.randn(3, 2, 11, width).to(dtype)
    cos, sin = torch.randn(2, tables, 11, turned).to(dtype)
    found = rotate(q, k, cos, sin, interleaved=interleaved)
    assert_close(found, exact.rotate(q, k, cos, sin, interleaved=interleaved))


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(7, 1, 1), (256, 8, 4), (12, 3, 2)])
def test_route(softmax, normalise, experts, groups, top_groups):
    logits, bias = torch.randn(40, experts) * 2, torch.randn(experts) / 10
    rule = Rule(5, softmax, normalise, 2.5, bias, groups, top_groups)
    found, expected = route(logits, rule), exact.route(logits, rule)
    assert torch.equal(found.experts, expected.experts)
    assert_close(found.shares, expected.shares)


@pytest.mark.parametrize("softmax", [False, True])
def test_a_token_is_routed_alike_in_any_batch(softmax):
    logits, rule = torch.randn(21, 48), Rule(4, softmax, True, 1.0, None, 4, 2)
    logits[17] = torch.nan
    together, alone = route(logits, rule), route(logits[18:19], rule)
    assert_same_bits([x[18:19] for x in together], list(alone))
    assert together.experts[17].tolist() == [0, 1, 2, 3]


def test_no_expert_is_chosen_twice_when_too_few_are_open():
    bias = torch.full((40,), -torch.inf).index_fill(0, torch.tensor([17, 39]), 0.0)
    found = route(torch.arange(40.0)[None] / 40, Rule(4, False, False, 1.0, bias))
    assert found.experts.tolist() == [[39, 17, 0, 1]]


def test_results_too_large_for_the_caches():
    """They are stored in another way."""
    x, norm = torch.randn(1, 66, 1000, 128), Norm(torch.randn(128), 1.0, 1e-6)
    cos, sin = torch.randn(2, 1, 1000, 128)
    assert_close(rms_norm(x, norm)[:, -1], exact.rms_norm(x[:, -1], norm))
    rest = x[:, :1], cos, sin
    found, expected = rotate(x, *rest, interleaved=False), exact.rotate(x[:, -1:], *rest, interleaved=False)
    assert_close(found[0][:, -1:], expected[0])


def test_tied_or_undefined_scores_choose_the_lowest_experts():
    found = route(torch.tensor([[0.0] * 6, [torch.nan] * 6]), Rule(3, True, True))
    assert found.experts.tolist() == [[0, 1, 2]] * 2
    assert found.shares[1].isnan().all()
