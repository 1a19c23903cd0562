import pytest
import torch
from serving.tiny_hybrid import HIDDEN, TinyHybrid, gqa_layer
from support import assert_close
from torch.nn.functional import scaled_dot_product_attention

from hybridattn.nn import Llama3Scaling, Rope, Yarn


@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize("window", [None, 4])
def test_the_layer_is_pytorchs_attention_in_both_passes(key_heads, window):
    layer = gqa_layer(key_heads=key_heads, window=window, rope=None, scale=0.7)
    x = torch.randn(2, 11, HIDDEN, requires_grad=True)
    q, k, v = (
        part(x).view(2, 11, -1, 8).transpose(1, 2) for part in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    visible = torch.ones(11, 11).tril().triu(1 - (window or 11)).bool()
    out = scaled_dot_product_attention(q, k, v, visible, scale=0.7, enable_gqa=True)
    results = layer(x), layer.o_proj(out.transpose(1, 2).flatten(2))
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in results), 1e-4)


def test_a_windowed_layer_decodes_long_after_its_first_rows_are_gone():
    model = TinyHybrid(gqa_layer(window=5, sinks=True), "gdn", "gqa", dtype=torch.float32)
    cache, tokens = model.cache(pages=32), torch.randint(32, (50,)).tolist()
    long, short, done = cache.add(), cache.add(), 0
    for step, count in enumerate([23, 1, 1, 9, 1, 15]):
        outputs = model.feed(cache, {long: tokens[done : done + count], short: [step]})
        done += count
        model.expect_fresh(outputs[long], tokens[:done])
        model.expect_fresh(outputs[short], list(range(step + 1)))


def test_a_cache_of_another_window_or_dtype_is_refused():
    model = TinyHybrid(gqa_layer(window=5), dtype=torch.float32)
    with pytest.raises(ValueError, match="but this layer needs"):
        model.serve(TinyHybrid(gqa_layer(window=4), dtype=torch.float32).cache(), [1, 2])
    with pytest.raises(TypeError, match=r"make it with dtype=torch\.float32"):
        model.serve(model.cache(dtype=torch.bfloat16), [1, 2])


STRETCH = {"factor": 2, "original_length": 8}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gqa_layer(key_heads=4), "no multiple of the 4 key_heads"),
        (lambda: gqa_layer(rope_dim=10), "a head has only 8 channels"),
        (lambda: gqa_layer(head_dim=7), "rope_dim must be even"),
        (lambda: gqa_layer(window=0), "window must be at least 1"),
        (lambda: gqa_layer(qk_norm=True), "qk_norm must be"),
        (lambda: Llama3Scaling(**STRETCH, high_turns=1), "high_turns must be above"),
        (lambda: Rope(yarn=Yarn(**STRETCH), llama3=Llama3Scaling(**STRETCH)), "only one can be given"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
