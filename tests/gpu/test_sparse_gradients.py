"""Gradients under a selection: through scratch in waves, and for wide latents in Hopper's own kernel."""

import pytest
import torch
from op_cases import selected_inputs, two_source_inputs
from support import IN_INTERPRETER, as_views, assert_close, assert_same_bits, gradients, sparse_inputs

from hybridattn.ops.attention.triton import backward

compiled_only = pytest.mark.skipif(IN_INTERPRETER, reason="needs a GPU, or the simulator")

WIDE = {"latent": 512, "rope": 64, "dtype": torch.bfloat16}


@pytest.fixture(params=[False, True], ids=["floats", "integers"])
def either_sum(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("either_sum")
def test_waves_change_no_gradient(ops, retune):
    inputs = selected_inputs([2, 0, 3], [30, 5, 19], page_size=8)
    seeds = [torch.randn_like(result) for result in ops.attention(**inputs)]
    at_once = gradients(ops.attention, inputs, seeds)
    retune(backward, "SCRATCH_BYTES", 5000)  # three tasks
    in_waves = gradients(ops.attention, inputs, seeds)
    assert_same_bits(in_waves["q"], at_once["q"])
    assert_close(in_waves.values(), at_once.values())


@compiled_only
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 72, "page_size": 16, "block_size": 2},
        {"heads": 5, "rope": 0, "dtype": torch.float16},
        {"heads": 16, "latent": 300, "rope": 6},
    ],
    ids=str,
)
def test_wide_latents(ops, options):
    inputs = sparse_inputs([1, 0, 3], [300, 9, 40], 70, **{**WIDE, **options})
    inputs["indices"][0, 2] = -1
    ops.check_gradients("sparse_mla", inputs)


@compiled_only
@pytest.mark.parametrize("scale", [0.05, -60.0])
def test_two_sources_of_wide_latents(ops, scale):
    """At the second scale logits are so large that the kernel measures each row's softmax again."""
    inputs = two_source_inputs([2, 1], [200, 9], sparse=True, window=70, heads=8, **WIDE)
    ops.check_gradients("sparse_mla", {**inputs, "scale": scale}, floor=1.0 if scale < 0 else 0.0)


@compiled_only
def test_views_of_wide_latents_change_no_bit_of_the_queries_gradient(ops):
    inputs = sparse_inputs([2], [100], 70, heads=8, **WIDE)
    case = inputs, [torch.randn_like(result) for result in ops.sparse_mla(**inputs)]
    found, expected = gradients(ops.sparse_mla, *as_views(case, "padded")), gradients(ops.sparse_mla, *case)
    assert_same_bits(found["q"], expected["q"])
    assert_close(found["kv"], expected["kv"])


@compiled_only
@pytest.mark.usefixtures("either_sum")
def test_many_heads_of_wide_latents(ops):
    ops.check_gradients("sparse_mla", sparse_inputs([2], [100], 70, heads=130, **WIDE))
