"""Gradients of `attention` with fewer key heads than query heads, and over pages."""

import pytest
import torch
from support import assert_same_bits, attention_inputs, differentiable, gradients, ints


@pytest.mark.parametrize("page_size", [None, 8])
def test_ragged_batch(kernels, dtype, page_size):
    shape = {"heads": 6, "key_heads": 2, "rope": 16, "dtype": dtype, "page_size": page_size}
    kernels.check_gradients("attention", attention_inputs([1, 0, 19, 2, 3], [70, 5, 19, 33, 0], **shape))


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 1), (10, 2), (600, 2)])
@pytest.mark.interpret(heads=[4])
def test_a_key_head_sums_over_its_whole_group(kernels, heads, key_heads):
    tokens = 3 if heads > 100 else kernels.size(130, 20)
    shape = {"heads": heads, "key_heads": key_heads, "key_dim": 20, "value_dim": 33}
    kernels.check_gradients("attention", attention_inputs((1, tokens), [tokens + 9], **shape))


def test_window_sinks_and_left_padding(kernels):
    inputs = attention_inputs([20, 4], [70, 6], heads=4, key_heads=2, page_size=4)
    options = {"window": 30, "sinks": torch.randn(4), "seq_starts": ints([31, 3])}
    kernels.check_gradients("attention", inputs | options)


def test_a_page_that_sequences_share_sums_their_gradients(kernels):
    inputs = attention_inputs((3, 4), [20, 18, 17], heads=4, key_heads=2, page_size=8)
    inputs["page_table"][1:, :2] = inputs["page_table"][0, :2]
    kernels.check_gradients("attention", inputs)


def test_training_and_compiling_change_no_bit(cpu_kernels):
    """A bfloat16 call that needs a gradient has a float32 output inside."""
    inputs = attention_inputs([1, 20], [70, 20], heads=4, key_heads=2, dtype=torch.bfloat16, page_size=8)
    op = cpu_kernels.attention
    assert_same_bits(op(**differentiable(inputs)), op(**inputs))
    seeds = [torch.randn_like(result) for result in op(**inputs)]
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_same_bits(gradients(compiled, inputs, seeds), gradients(op, inputs, seeds))
