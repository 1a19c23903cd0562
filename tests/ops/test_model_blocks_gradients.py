"""The gradients of the rest of a model (adapters, experts, norms, RoPE and the loss) against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import GRADIENT_TOLERANCE, assert_close, assert_same_bits

import hybridattn
from hybridattn.backends.cpu import launch
from hybridattn.ops.activation.api import SILU, TANH_GELU, Activation, gated_activation
from hybridattn.ops.cross_entropy.api import cross_entropy
from hybridattn.ops.feed_forward.api import train_experts
from hybridattn.ops.linear.api import weight_gradient
from hybridattn.ops.low_rank.api import add_low_rank
from hybridattn.ops.rms_norm.api import Norm, rms_norm
from hybridattn.ops.rope.api import rotate
from hybridattn.ops.routing.api import Routing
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
        expected = torch.autograd.grad(exact, wide, gradient, retain_graph=True)
        assert_close(found, expected, GRADIENT_TOLERANCE[out.dtype])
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
        ((2, 8), 600, 1100, 16),
        ((3,), 37, 530, 8),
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


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(0, 2, 1), (5, 8, 3), (40, 70, 6), (500, 2, 2)])
@pytest.mark.parametrize(
    ("width", "hidden", "transposed"), [(64, 96, False), (37, 21, False), (48, 208, True)]
)
def test_experts(tokens, experts, top_k, width, hidden, transposed, dtype):
    x, shares = torch.randn(tokens, width).to(dtype), torch.rand(tokens, top_k).to(dtype)
    shapes = (2 * hidden, width), (width, hidden)
    weights = [(torch.randn(experts, *shape) / shape[1] ** 0.5).to(dtype) for shape in shapes]
    # Some tokens choose an expert twice, and some the one that stands for none.
    chosen = torch.randint(experts + 1, (tokens, top_k))

    def formula(x, gate_up, down, shares):
        gate, up = torch.einsum("ti,efi->etf", x, gate_up).chunk(2, 2)
        each = (shares * (chosen == torch.arange(experts)[:, None, None])).sum(2, keepdim=True)
        return torch.einsum("etf,eof->to", F.silu(gate) * up * each, down)

    weights = [weight.mT.contiguous().mT if transposed else weight for weight in weights]
    check(
        lambda x, a, b, shares: train_experts(x, a, b, Routing(shares, chosen)), formula, x, *weights, shares
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 1), (3, 200, 400), (601, 208, 448), (300, 7, 35)]
)
def test_a_weights_gradient(tokens, outputs, inputs, dtype):
    grad, x = torch.randn(1, tokens, outputs).to(dtype), torch.randn(1, tokens, inputs).to(dtype)
    for weight in (torch.empty(outputs, inputs), torch.empty(inputs, outputs, dtype=dtype).T):
        found = weight_gradient(weight, grad, x)
        assert found.dtype is weight.dtype and found.is_contiguous() == weight.is_contiguous()
        assert_close(found, grad[0].double().T @ x[0].double())


def sharp_and_shifted(gate, up):
    gate = gate.clamp(max=1.5)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.5, 0.5) + 1)


FORMULAS = {
    SILU: lambda gate, up: F.silu(gate) * up,
    TANH_GELU: lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    Activation(curve_limit=1.5, up_limit=0.5): lambda gate, up: (
        F.silu(gate).clamp(max=1.5) * up.clamp(-0.5, 0.5)
    ),
    Activation(1.702, gate_limit=1.5, up_limit=0.5, up_shift=1.0): sharp_and_shifted,
}


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("shape", [(3, 7), (2, 40, 600), (1, 0, 8)])
def test_gated_activation(shape, activation, dtype):
    gate, up = (3 * torch.randn(shape)).to(dtype), torch.randn(shape).to(dtype) / 3
    check(partial(gated_activation, activation=activation), FORMULAS[activation], gate, up)


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("tokens", [2, 50])
def test_experts_with_each_activation(tokens, activation):
    x, shares, chosen = torch.randn(tokens, 37), torch.rand(tokens, 2), torch.randint(3, (tokens, 2))

    def formula(x, gate_up, down, shares):
        hidden = FORMULAS[activation](*torch.einsum("ti,tkfi->tkf", x, gate_up[chosen]).chunk(2, 2))
        return torch.einsum("tkf,tkof,tk->to", hidden, down[chosen], shares)

    check(
        lambda x, a, b, shares: train_experts(x, a, b, Routing(shares, chosen), activation),
        formula,
        *(x, torch.randn(3, 42, 37) / 4, torch.randn(3, 37, 21) / 8, shares),
    )


@pytest.mark.parametrize("classes", [2, 37, 2500])
def test_cross_entropy(classes, dtype):
    logits, labels = (3 * torch.randn(9, classes)).to(dtype), torch.randint(classes, (9,))
    labels[2] = -100
    formula = partial(F.cross_entropy, target=labels, reduction="none")
    if dtype is torch.float32:
        check(lambda x: cross_entropy(x, labels, -100), formula, logits.clone())
    logits[0], logits[1, : labels[1]] = logits[0] + 1e4, -torch.inf
    logits, wide = logits.detach().requires_grad_(), logits.detach().double().requires_grad_()
    losses, exact = cross_entropy(logits, labels, -100), formula(wide)
    assert_close(losses, exact)
    assert_close(torch.autograd.grad(losses.sum(), logits), torch.autograd.grad(exact.sum(), wide))


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        cross_entropy(torch.zeros(2, 5), torch.tensor([0, label]), -100)


@pytest.mark.parametrize("threads", [16], indirect=True)
@pytest.mark.parametrize("name", ["low rank", "norm", "attention", "kda"])
def test_a_crowded_machine_changes_no_bit_of_a_gradient(name, threads, monkeypatch):
    x, y, z = torch.randn(3, 1, 400, 1, 48)
    inputs, op = {
        "low rank": ((x, y, torch.randn(4, 48), torch.randn(48, 4)), partial(add_low_rank, scale=2.0)),
        "norm": ((x, torch.randn(48)), lambda x, weight: rms_norm(x, Norm(weight, 0.0, 1e-6))),
        "attention": ((x[:, :200], y, z), hybridattn.attention),
        "kda": ((x, y / 7, z, -x.abs() / 99, y[..., 0].sigmoid()), lambda *x: hybridattn.kda(*x)[0]),
    }[name]
    inputs, found = [x.clone().requires_grad_() for x in inputs], []
    for team in (1, 3, 16):
        monkeypatch.setattr(launch, "team_size", lambda team=team: team)
        found.append(torch.autograd.grad(op(*inputs).square().sum(), inputs))
        assert_same_bits(found[-1], found[0])


def test_gated_activation_of_huge_gates():
    gate = torch.tensor([[-1e30, -200.0, 200.0, 1e30]], requires_grad=True)
    out = gated_activation(gate, torch.ones(1, 4))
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


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(5, 3, 7), (2, 150, 4, 64)])
def test_rms_norm_of_groups(shape, dtype):
    check(
        lambda x, weight: rms_norm(x, Norm(weight, 1.0, 0.01)),
        lambda x, weight: F.rms_norm(x, shape[-1:], eps=0.01) * (weight + 1),
        torch.randn(shape).to(dtype),
        torch.randn(shape[-2:]).to(dtype),
    )


@pytest.mark.parametrize(("width", "turned"), [(64, 64), (10, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate(width, turned, interleaved, dtype):
    cos, sin = torch.randn(2, 1, 11, turned).to(dtype)

    def formula(q, k):
        return torch.cat(blocks.rotate(q, k, cos, sin, interleaved=interleaved), 1)

    q, k = torch.randn(2, 3, 11, width).to(dtype), torch.randn(2, 1, 11, width).to(dtype)
    check(lambda q, k: torch.cat(rotate(q, k, cos, sin, interleaved=interleaved), 1), formula, q, k)
