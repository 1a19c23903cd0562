"""A weight is far larger than a short prompt, so copying it costs more than the whole call."""

import math

import pytest
import torch

import hybridattn


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
@pytest.mark.parametrize("mode", ["inference", "training", "autocast"])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("tokens", [1, 17])
def test_no_call_copies_the_weight(tokens, whole, mode, form):
    heads, nope, latent = 8, 96, 128
    weight = torch.randn(
        heads * 2 * nope, latent, dtype=torch.float32 if mode == "autocast" else torch.bfloat16
    )
    weight.requires_grad_(mode == "training")
    q, rows = torch.randn(1, tokens, heads, nope).bfloat16(), torch.randn(1, tokens, latent).bfloat16()
    up = (
        {"up_weight": weight}
        if whole
        else dict(zip(["key_up", "value_up"], weight.view(heads, -1, latent).chunk(2, 1)))
    )
    # The profiler also sees the copies that PyTorch's matmuls make inside.
    with (
        torch.autocast("cpu", enabled=mode == "autocast"),
        torch.profiler.profile(record_shapes=True, profile_memory=True) as profile,
    ):
        hybridattn.latent_attention(q, None, rows, scale=0.1, form=form, **up)
    assert profile.events()
    copies = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    matrices = [
        shape
        for shape in copies
        if sorted(shape[-2:]) == [nope, latent] or math.prod(shape) >= weight.numel() // 4
    ]
    joined = [event.cpu_memory_usage for event in profile.events() if event.name == "aten::cat"]
    assert not matrices and max(joined, default=0) < weight.nbytes // 4
