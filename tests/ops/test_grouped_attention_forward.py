"""`attention` with fewer key heads than query heads, and over pages."""

import pytest
import torch
from op_cases import ATTENTION_OPTIONS, attention_options
from support import VIEWS, as_views, assert_close, assert_same_bits, attention_inputs, ints, map_tensors
from torch.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.interpret(style=["padded"])


@pytest.mark.parametrize("tokens", [1, 9])
def test_consecutive_query_heads_share_a_key_head_as_in_pytorch(ops, tokens):
    q, k, v = torch.randn(2, tokens, 6, 24), torch.randn(2, 9, 2, 24), torch.randn(2, 9, 2, 10)
    heads_first = [x.double().transpose(1, 2) for x in (q, k, v)]
    expected = scaled_dot_product_attention(*heads_first, is_causal=tokens > 1, enable_gqa=True)
    assert_close(ops.attention(q, k, v), expected.transpose(1, 2))


@pytest.mark.parametrize("page_size", [None, 8])
def test_ragged_batch(kernels, dtype, page_size):
    shape = {"heads": 6, "key_heads": 2, "rope": 16, "dtype": dtype, "page_size": page_size}
    kernels.check("attention", attention_inputs([1, 0, 19, 2, 3], [70, 5, 19, 33, 0], **shape))


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(8, 2, 256), (32, 8, 128)])
@pytest.mark.interpret(dtype=[torch.float16], heads=[8])
def test_real_widths(kernels, dtype, heads, key_heads, width):
    shape = {"heads": heads, "key_heads": key_heads, "key_dim": width, "value_dim": width, "dtype": dtype}
    queries, keys = kernels.size(([1, 2, 100], [1100, 300, 120]), ([1, 18], [70, 20]))
    kernels.check("attention", attention_inputs(queries, keys, page_size=64, **shape))


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_dim", "value_dim"),
    [(4, 1, 16, 16), (70, 70, 16, 32), (15, 5, 33, 7), (35, 5, 48, 130), (36, 9, 512, 512), (800, 2, 3, 1)],
)
@pytest.mark.interpret(heads=[4, 15])
def test_any_group_and_width(kernels, heads, key_heads, key_dim, value_dim):
    shape = {"heads": heads, "key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
    keys = kernels.size([401, 37, 9], [41, 37, 9])
    kernels.check("attention", attention_inputs([1, 2, 5], keys, **shape))


@pytest.mark.parametrize(("group", "tokens"), [(3, 3), (7, 2), (11, 1), (16, 1), (5, 4), (4, 8), (11, 3)])
@pytest.mark.parametrize("value_dim", [48, 39])
def test_large_groups_and_drafts_on_a_long_cache(cpu_kernels, dtype, group, tokens, value_dim):
    shape = {"heads": 5 * group, "key_heads": 5, "value_dim": value_dim, "dtype": dtype, "page_size": 16}
    inputs = attention_inputs([tokens] * 3, [701, 97, 96], **shape)
    cpu_kernels.check("attention", {**inputs, "seq_starts": ints([3, 0, 1])})


@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
@pytest.mark.parametrize("group", [2, 5])
@pytest.mark.interpret(group=[2])
def test_options(kernels, option, group):
    inputs = attention_inputs([3, 4], [70, 6], heads=3 * group, key_heads=3, page_size=8)
    options = attention_options(option)
    if "sinks" in options:
        options["sinks"] = options["sinks"].repeat(group)
    kernels.check("attention", inputs | options)


@pytest.mark.parametrize("tokens", [1, 2, 20])
def test_pages_that_left_the_window_may_hold_nan(kernels, dtype, tokens):
    inputs = attention_inputs((1, tokens), [120], heads=4, key_heads=2, dtype=dtype, page_size=4)
    stale = torch.arange(120 - tokens - 8)
    for rows in (inputs["k"], inputs["v"]):
        rows[inputs["page_table"][0, stale // 4], stale % 4] = torch.nan
    kernels.check("attention", {**inputs, "window": 9})


def test_queries_far_apart_read_no_row_between_their_windows(kernels):
    inputs = attention_inputs((1, 2), [90], heads=4, key_heads=2)
    inputs["k"][:, 10:80] = inputs["v"][:, 10:80] = torch.nan
    kernels.check("attention", {**inputs, "positions": ints([[9, 84]]), "window": 5})


@pytest.mark.parametrize("style", [*VIEWS, "heads first"])
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.interpret(dtype=[torch.float16])
def test_views_equal_contiguous_copies(kernels, dtype, style, tokens):
    inputs = attention_inputs((2, tokens), [kernels.size(500, 40), 20], heads=8, key_heads=2, dtype=dtype)
    rows = {name: inputs[name] for name in "qkv"}
    if style == "heads first":  # as transformers holds them
        views = map_tensors(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), rows)
    else:
        views = as_views(rows, style)
    assert_same_bits(kernels.attention(**inputs | views), kernels.attention(**inputs))


@pytest.mark.parametrize("tokens", [2, 10, 40])
@pytest.mark.interpret(dtype=[torch.float16], tokens=[2, 40])
def test_later_tokens_never_change_earlier_ones(kernels, dtype, tokens):
    keys, cut = kernels.size(500, 50), tokens // 2
    inputs = attention_inputs((1, tokens), [keys], heads=4, key_heads=2, dtype=dtype)
    expected = [result[:, :cut] for result in kernels.attention(**inputs)]
    inputs["q"][:, cut:] *= -30
    inputs["k"][:, keys - cut :] *= -30
    inputs["v"][:, keys - cut :] *= -30
    assert_same_bits([result[:, :cut] for result in kernels.attention(**inputs)], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(1, 1, 3, 32)}, "k has 2 heads, which must divide the 3 heads of q"),
        ({"v": torch.zeros(4, 8, 4, 16)}, "v has 4 heads, but k has 2"),
        ({"seq_lens": None}, "seq_lens is required"),
        ({"cu_seqlens_k": ints([0, 8])}, "cu_seqlens_k"),
    ],
)
def test_refusals(ops, changes, message):
    inputs = attention_inputs((1, 1), [9], heads=4, key_heads=2, page_size=8)
    with pytest.raises(ValueError, match=message):
        ops.attention(**inputs | map_tensors(lambda x: x.to(ops.device), changes))
