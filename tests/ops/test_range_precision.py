"""The ends of the ranges of values and sizes in which the delta rule and its small ops keep their bounds."""

import pytest
import torch
from support import conv_inputs, kda_inputs, norm_inputs

CASES = {
    "values": (
        "kda",
        lambda: kda_inputs([1, 20], heads=1, state=True),
        ["v", "initial_state"],
        (1e-30, 1e36),
    ),
    "queries": ("kda", lambda: kda_inputs([1, 20], heads=1), ["q"], (1e-30, 1e36)),
    "normalised": (
        "kda",
        lambda: kda_inputs([1, 20], heads=1) | {"qk_l2norm": True},
        ["q", "k"],
        (1e-15, 1e17),
    ),
    "convolution": ("causal_conv1d", lambda: conv_inputs([1, 9], bias=False), ["x"], (1e-30, 1e36)),
    "norm": ("gated_rms_norm", lambda: norm_inputs((5, 128)), ["x"], (1e-30, 1e17)),
    "norm without eps": ("gated_rms_norm", lambda: norm_inputs((5, 128)) | {"eps": 0}, ["x"], (1e-15, 1e17)),
}


@pytest.mark.parametrize("end", [0, 1], ids=["small", "large"])
@pytest.mark.parametrize("case", CASES)
def test_very_small_and_very_large_values(kernels, case, end):
    name, make, scaled, ends = CASES[case]
    inputs = make()
    inputs |= {argument: inputs[argument] * ends[end] for argument in scaled}
    kernels.check(name, inputs)
    if not kernels.interpreted:
        kernels.check_gradients(name, inputs)


@pytest.mark.parametrize(
    ("name", "argument", "shapes"),
    [
        ("kda", "v", [(1, 0, 1, 1), (1, 0, 1, 1), (1, 0, 1, 2**31), (1, 0, 1), (1, 0, 1)]),
        ("kda_gate", "raw", [(1, 0, 2**16, 2**15), (2**16,)]),
        ("causal_conv1d", "x", [(1, 0, 2**31), (2**31, 1)]),
        ("gated_rms_norm", "x", [(0, 2**31), (0, 2**31)]),
        ("write_cache", "rows", [(0, 1, 2**31), (0, 2**31)]),
    ],
)
def test_a_token_too_wide_for_32_bit_counters_is_refused(ops, name, argument, shapes):
    tensors = [torch.zeros(()).expand(shape) for shape in shapes]
    slots = [torch.zeros(0, dtype=torch.int32)] if name == "write_cache" else []
    with pytest.raises(ValueError, match=f"^{argument} has {2**31} numbers a token"):
        getattr(ops, name)(*tensors, *slots)
