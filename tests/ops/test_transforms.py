"""Function transforms give an op's true derivatives, or raise. They never give zero in their place."""

import pytest
import torch
from op_cases import DIFFERENTIABLE, sample
from support import WRITTEN, assert_close, assert_same_bits, copy_of, map_tensors, tensors_in, widen
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten

import hybridattn


def as_function(op, inputs):
    """The op's first result as a function of its float tensors, and those tensors."""
    leaves, structure = tree_flatten(map_tensors(torch.nan_to_num, inputs))
    places = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.is_floating_point()]

    def function(*floats):
        given = dict(zip(places, floats))
        return tensors_in(op(**structure.unflatten(given.get(at, x) for at, x in enumerate(leaves))))[0]

    return function, tuple(leaves[at] for at in places)


def test_the_delta_rules_derivative_in_its_value(kernels):
    one = torch.ones(1, 1, 1, 1)
    _, tangent = torch.func.jvp(lambda v: kernels.kda(one, one, v, 0 * one, one[0])[0], (one,), (one,))
    assert tangent.item() == 1


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_tangents_equal_finite_differences(native_kernels, name):
    inputs = sample(name, (1, 3))
    function, floats = as_function(getattr(native_kernels, name), inputs)
    exact, wide = as_function(getattr(hybridattn, name), widen(inputs))
    directions = tuple(map(torch.randn_like, floats))
    ahead, behind = (exact(*(x + h * d.double() for x, d in zip(wide, directions))) for h in (1e-6, -1e-6))
    expected = (ahead - behind) / 2e-6
    assert_close(torch.func.jvp(function, floats, directions)[1], expected, 1e-4)
    with forward_ad.dual_level():
        dual = function(*map(forward_ad.make_dual, floats, directions))
        assert_close(forward_ad.unpack_dual(dual).tangent, expected, 1e-4)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_grad_and_vmap_equal_a_loop_with_autograd(native_kernels, name):
    function, floats = as_function(getattr(native_kernels, name), sample(name, (1, 3)))
    batch = [torch.stack([x, x / 2]).requires_grad_() for x in floats]

    def loss(*values):
        return function(*values).square().sum()

    looped = torch.stack([loss(*member) for member in zip(*batch)])
    expected = torch.autograd.grad(looped.sum(), batch)
    mapped = torch.vmap(loss)(*batch)
    assert_close(mapped, looped)
    assert_close(torch.autograd.grad(mapped.sum(), batch), expected, 1e-5)
    each = torch.vmap(torch.func.grad(loss, argnums=tuple(range(len(batch)))))(*batch)
    assert_close(each, expected, 1e-5)


def test_jacobians_in_both_modes_and_a_nested_gradient(native_kernels):
    x, gate = torch.randn(2, 1, 1, 2, 4)

    def norm(x):
        return native_kernels.gated_rms_norm(x, gate)

    assert_close(torch.func.jacrev(norm)(x), torch.func.jacfwd(norm)(x), 1e-4)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.func.grad(lambda x: torch.func.grad(lambda x: norm(x).square().sum())(x).sum())(x)


@pytest.mark.parametrize("name", WRITTEN)
def test_an_op_that_writes_refuses_a_transform_before_it_writes(kernels, name):
    inputs = sample(name, (1, 2))
    before, source = copy_of(inputs[WRITTEN[name]]), "rows" if name == "write_cache" else next(iter(inputs))

    def op(x):
        getattr(kernels, name)(**{**inputs, source: x})
        return x

    x = inputs[source]
    for transformed in (lambda: torch.func.jvp(op, (x,), (x,)), lambda: torch.vmap(op)(x[None])):
        with pytest.raises(RuntimeError, match=name):
            transformed()
    assert_same_bits(inputs[WRITTEN[name]], before)


def test_a_vectorised_jacobian(native_kernels):
    function, floats = as_function(native_kernels.gated_rms_norm, sample("gated_rms_norm", (1, 1)))
    looped, batched = (
        torch.autograd.functional.jacobian(function, floats, vectorize=v) for v in (False, True)
    )
    assert_close(batched, looped)
