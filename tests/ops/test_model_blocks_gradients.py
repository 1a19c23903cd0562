"""The gradients of the rest of a model (adapters, activations, norms and RoPE) against float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_bits

from hybridattn.ops.activation.api import gated_silu
from hybridattn.ops.low_rank.api import add_low_rank
from hybridattn.ops.rms_norm.api import Norm, rms_norm
from hybridattn.ops.rope.api import rotate
from hybridattn.testing import blocks


def check(op, formula, *inputs):
    """Compares the result and every gradient, and then a second derivative."""
    inputs = [x.requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out, exact = op(*inputs), formula(*wide)
    assert_close(out, exact)
    seed = torch.randn(out.shape[::-1]).to(out.dtype).permute(*reversed(range(out.ndim)))
    for gradient in (seed, seed.contiguous()):
        found = torch.autograd.grad(out, inputs, gradient, retain_graph=True)
        assert_close(found, torch.autograd.grad(exact, wide, gradient, retain_graph=True))
    if out.dtype is torch.float32:
        assert_close(penalty_gradients(out, inputs), penalty_gradients(exact, wide), 1e-4)


def penalty_gradients(out, inputs):
    slopes = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rank"),
    [
        ((1,), 1, 1, 1),
        ((2, 0), 8, 8, 2),
        ((2, 41), 600, 1100, 16),
        ((1, 2, 30), 37, 530, 21),
        ((9,), 64, 5, 70),
    ],
)
def test_low_rank_update(tokens, inputs, outputs, rank, dtype):
    base, x = torch.randn(*tokens, outputs).to(dtype), torch.randn(*tokens, inputs).to(dtype)
    down, up = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    check(
        lambda *inputs: add_low_rank(*inputs, 0.7),
        lambda base, x, down, up: base + 0.7 * x @ down.T @ up.T,
        *(base, x, down, up),
    )


def test_a_low_rank_update_keeps_tokens_apart_and_its_result_may_be_edited():
    base, x, down, up = torch.randn(30, 40), torch.randn(30, 20), torch.randn(4, 20), torch.randn(40, 4)
    clean = add_low_rank(base, x, down, up, 2.0)
    x[0, 3] = base[1, 39] = torch.nan
    out = add_low_rank(base, x.requires_grad_(), down, up, 2.0)
    assert_same_bits(out.detach()[2:], clean[2:])
    out.mul_(3).sum().backward()
    assert_close(x.grad, (6 * up.double().sum(0) @ down.double()).expand(30, -1))


@pytest.mark.parametrize("shape", [(3, 7), (2, 40, 600), (1, 0, 8)])
def test_gated_silu(shape, dtype):
    gate, up = (3 * torch.randn(shape)).to(dtype), torch.randn(shape).to(dtype) / 3
    check(gated_silu, lambda gate, up: F.silu(gate) * up, gate, up)


def test_gated_silu_of_huge_gates():
    gate = torch.tensor([[-1e30, -200.0, 200.0, 1e30]], requires_grad=True)
    out = gated_silu(gate, torch.ones(1, 4))
    torch.testing.assert_close(out, F.silu(gate))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), gate)[0], torch.tensor([[0.0, 0, 1, 1]]))


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(3, 7), (2, 300, 64), (2, 3, 5, 40), (1, 0, 8)])
def test_rms_norm(shape, dtype):
    check(
        lambda x, weight: rms_norm(x, Norm(weight, 1.0, 0.01)),
        lambda x, weight: F.rms_norm(x, weight.shape, weight + 1, 0.01),
        torch.randn(shape).to(dtype),
        torch.randn(shape[-1]).to(dtype),
    )


@pytest.mark.parametrize(("width", "turned"), [(64, 64), (10, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate(width, turned, interleaved, dtype):
    cos, sin = torch.randn(2, 1, 11, turned).to(dtype)

    def formula(q, k):
        return torch.cat(blocks.rotate(q, k, cos, sin, interleaved=interleaved), 1)

    q, k = torch.randn(2, 3, 11, width).to(dtype), torch.randn(2, 1, 11, width).to(dtype)
    check(lambda q, k: torch.cat(rotate(q, k, cos, sin, interleaved=interleaved), 1), formula, q, k)
