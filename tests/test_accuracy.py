"""The comparisons that the other tests rest on can fail."""

import pytest
import torch
from support import (
    GRADIENT_TOLERANCE,
    TOLERANCE,
    WORST_FACTOR,
    Ops,
    assert_close,
    norm_inputs,
    relative_error,
    worst_error,
)

import hybridattn
from hybridattn.testing import accuracy


def test_the_library_states_the_bounds_that_are_tested():
    assert accuracy.RESULT_BOUNDS.items() <= TOLERANCE.items()
    assert (accuracy.GRADIENT_BOUNDS, accuracy.WORST_FACTOR) == (GRADIENT_TOLERANCE, WORST_FACTOR)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_wrong_element_in_a_million_fails(dtype):
    expected = torch.randn(1000, 1000, dtype=torch.float64)
    expected[3, 4] = 0.5
    actual = expected.to(dtype)
    assert_close(actual, expected)
    actual[3, 4] += 10 * TOLERANCE[dtype]
    assert relative_error(actual, expected) < TOLERANCE[dtype]
    with pytest.raises(AssertionError, match=r"an element is off .* at \(3, 4\)"):
        assert_close(actual, expected)


def test_a_small_error_everywhere_fails():
    with pytest.raises(AssertionError, match="relative error"):
        assert_close(torch.full((100,), 1 + 2e-5), 1.0)


@pytest.mark.parametrize("measure", [relative_error, worst_error])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [(torch.nan, 1), (1, torch.nan), (torch.inf, 1), (1, torch.inf), (-torch.inf, torch.inf)],
)
def test_a_wrong_infinity_or_any_nan_passes_no_bound(measure, actual, expected):
    assert not measure(torch.tensor([1.0, actual]), torch.tensor([1.0, expected])) < torch.inf


def test_equal_infinities_hide_no_error():
    assert_close(torch.tensor([-torch.inf, 1.0]), torch.tensor([-torch.inf, 1.0]))
    assert worst_error(torch.tensor([-torch.inf, 3.0]), torch.tensor([-torch.inf, 2.0])) == 0.5


def test_one_wrong_element_of_a_gradient_fails(monkeypatch):
    right = hybridattn.gated_rms_norm

    def spoil(gradient):
        return gradient.index_put((torch.tensor(3), torch.tensor(4)), torch.tensor(3e-3), accumulate=True)

    def wrong(x, *, backend, **others):
        if backend == "cpu" and x.requires_grad:
            x.register_hook(spoil)
        return right(x, **others, backend="reference")

    monkeypatch.setattr(hybridattn, "gated_rms_norm", wrong)
    with pytest.raises(AssertionError, match="gradient of x: an element is off"):
        Ops("cpu").check_gradients("gated_rms_norm", norm_inputs((300, 128)))
