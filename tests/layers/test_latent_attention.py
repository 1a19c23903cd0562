"""Both forms of MLA, whole and in tiles, against the expanded definition in float64."""

import pytest
import torch
from support import assert_close

import hybridattn
from hybridattn.ops.latent_attention import api as forms
from hybridattn.ops.latent_attention import cost

HEADS, NOPE, ROPE, LATENT, VALUE = 6, 8, 4, 16, 10
SCALE = 0.2


@pytest.fixture(params=["whole", "tiled"], autouse=True)
def tiling(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "tiled":
        monkeypatch.setattr(cost, "CPU_TILE", 1)
        monkeypatch.setattr(cost, "FEWEST_TOKENS", 5)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def inputs(batch, tokens):
    up = normal(HEADS, NOPE + VALUE, LATENT) / 4
    return normal(batch, tokens, HEADS, NOPE), normal(batch, tokens, HEADS, ROPE), up


def definition(q_nope, q_rope, rows, up, **keywords):
    k, v = torch.einsum("nsr,hwr->nshw", rows[..., :LATENT], up).split([NOPE, VALUE], -1)
    return hybridattn.attention((q_nope, q_rope), (k, rows[..., LATENT:]), v, scale=SCALE, **keywords)


def attend(q_nope, q_rope, kv, up, **keywords):
    return hybridattn.latent_attention(
        q_nope, q_rope, kv, up[:, :NOPE], up[:, NOPE:], scale=SCALE, **keywords
    )


@pytest.mark.parametrize("form", [None, "absorbed", "expanded"])
def test_flat_rows_with_padding_window_and_sinks(form):
    q_nope, q_rope, up = inputs(2, 13)
    rows = normal(2, 24, LATENT + ROPE)
    keywords = {"seq_lens": torch.tensor([20, 13]), "seq_starts": torch.tensor([3, 1]), "window": 9}
    keywords |= {"sinks": normal(HEADS), "return_lse": True}
    pair = rows.split([LATENT, ROPE], -1)
    actual = attend(q_nope, q_rope, pair, up, form=form, max_seq_len=20, **keywords)
    torch.testing.assert_close(actual, definition(q_nope, q_rope, rows, up, **keywords))


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_paged_rows_never_leak_unused_nan_into_gradients(form):
    q_nope, q_rope, up = inputs(1, 13)
    up.requires_grad_()
    pages = normal(6, 4, LATENT + ROPE)
    pages[0] = pages[1, 2:] = torch.nan
    table = torch.tensor([[4, 2, 5], [3, 1, -1]])
    keywords = {"seq_lens": torch.tensor([12, 6]), "cu_seqlens": torch.tensor([0, 9, 13])}
    actual = attend(q_nope, q_rope, pages, up, form=form, page_table=table, **keywords)
    expected = definition(q_nope, q_rope, pages[table].flatten(1, 2).nan_to_num(), up, **keywords)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), up) for x in (actual, expected)))


@pytest.mark.parametrize("form", [None, "absorbed", "expanded"])
def test_packed_rows(form):
    q_nope, q_rope, up = inputs(1, 17)
    rows, bounds = normal(1, 17, LATENT + ROPE), torch.tensor([0, 7, 7, 17])
    actual = attend(q_nope, q_rope, rows, up, form=form, cu_seqlens=bounds, cu_seqlens_k=bounds)
    torch.testing.assert_close(actual, definition(q_nope, q_rope, rows, up, cu_seqlens=bounds))


@pytest.mark.parametrize("cached", [0, 3, 12])
def test_dense_first_tokens_equal_their_selection(cached):
    q_nope, q_rope, up = inputs(2, 19)
    rows = normal(2, 19 + cached, LATENT + ROPE)
    units = hybridattn.index_topk(normal(2, 19, 16, 4), normal(2, 19 + cached, 4), normal(2, 19, 16), 8)
    absorbed = torch.einsum("bthk,hkr->bthr", q_nope, up[:, :NOPE])
    latents = hybridattn.sparse_mla((absorbed, q_rope), rows, units, scale=SCALE)
    expected = torch.einsum("bthr,hvr->bthv", latents, up[:, NOPE:])
    torch.testing.assert_close(attend(q_nope, q_rope, rows, up, indices=units, dense_below=8), expected)
    folded = hybridattn.latent_attention(q_nope, q_rope, rows, up[:, :NOPE], None, scale=SCALE, indices=units)
    torch.testing.assert_close(folded, latents)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 1e-2)]
)
@pytest.mark.parametrize(("cached", "tokens", "unit"), [(0, 150, 1), (0, 70, 1), (50, 77, 1), (7, 130, 4)])
def test_masked_tokens_equal_their_selection(cached, tokens, unit, dtype, error, monkeypatch):
    masks, make_mask = [], forms.selection_mask
    monkeypatch.setattr(forms, "selection_mask", lambda *args: masks.append(make_mask(*args)) or masks[-1])
    q_nope, q_rope, up = inputs(2, tokens)
    up, rows = torch.cat([up] * 2, 2) / 2, normal(2, tokens + cached, 2 * LATENT + ROPE)
    q_nope, q_rope, up, rows = (x.to(dtype) for x in (q_nope, q_rope, up, rows))
    layout = {
        "seq_lens": torch.tensor([tokens + cached, tokens + cached // 2]),
        "seq_starts": torch.tensor([0, 8]),
    }
    scoring = normal(2, tokens, 16, 4), normal(2, tokens + cached, 4), normal(2, tokens, 16)
    units = hybridattn.index_topk(*scoring, 40 // unit, block_size=unit, **layout)
    keywords = {"indices": units, "block_size": unit, "sinks": normal(HEADS), "window": 60, **layout}
    halves = rows.split([2 * LATENT, ROPE], -1)
    expected = attend(q_nope.double(), q_rope.double(), [x.double() for x in halves], up.double(), **keywords)
    actual = attend(q_nope, q_rope, halves, up, dense_below=40, **keywords)
    assert len(masks) == 1 and not masks[0].all()
    assert (actual - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 2), (2, 13)])
def test_sixteen_bit_weights(batch, tokens, dtype):
    q_nope, q_rope, up = (x.to(dtype) for x in inputs(batch, tokens))
    rows = normal(batch, 30, LATENT + ROPE).to(dtype)
    expected = definition(*(x.double() for x in (q_nope, q_rope, rows, up)))
    actual = attend(q_nope, q_rope, rows, up, form="absorbed")
    assert actual.dtype is dtype
    assert (actual - expected).norm() < 6e-3 * expected.norm()


class Bent(torch.nn.Module):
    """An up-projection for which no matrix is right. It counts its calls."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = torch.nn.Linear(LATENT, HEADS * (NOPE + VALUE)).double(), 0

    def forward(self, latent):
        self.calls += 1
        assert latent.isfinite().all()
        return self.linear(latent).tanh()


def bent_definition(bent, q_nope, q_rope, rows, visible):
    k, v = bent(rows[..., :LATENT]).unflatten(2, (HEADS, -1)).split([NOPE, VALUE], 3)
    scores = torch.einsum("bthk,bshk->bhts", q_nope, k) + torch.einsum(
        "bthp,bsp->bhts", q_rope, rows[..., LATENT:]
    )
    weights = (SCALE * scores).masked_fill(~visible[:, None], -torch.inf).softmax(3)
    return torch.einsum("bhts,bshv->bthv", weights, v)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("layout", ["flat", "paged", "packed"])
@pytest.mark.parametrize("tokens", [1, 11])
def test_a_callable_alone_is_called_once_and_is_right_in_both_passes(tokens, layout, sparse, trains):
    (q_nope, q_rope, _), bent = inputs(2, tokens), Bent()
    rows, lengths = normal(2, 16, LATENT + ROPE).requires_grad_(), torch.tensor([15, 12])
    key = torch.arange(16)
    visible = key <= (lengths[:, None] - tokens + torch.arange(tokens))[..., None]
    keywords = {"seq_lens": lengths}
    if sparse:
        scoring = normal(2, tokens, 16, 4), normal(2, 16, 4), normal(2, tokens, 16)
        keywords |= {"indices": hybridattn.index_topk(*scoring, 6, seq_lens=lengths), "dense_below": 6}
        visible &= (keywords["indices"][..., None] == key).any(2)
    expected = bent_definition(bent, q_nope, q_rope, rows, visible)

    kv, bent.calls = rows.masked_fill((key >= lengths[:, None])[..., None], torch.nan), 0
    if layout == "paged":
        kv, keywords["page_table"] = kv.view(8, 4, -1).flip(0), torch.arange(8).flip(0).view(2, 4)
    if layout == "packed":
        q_nope, q_rope, kv = (x.flatten(0, 1)[None] for x in (q_nope, q_rope, kv))
        keywords |= {"cu_seqlens": torch.arange(3) * tokens, "cu_seqlens_k": torch.arange(3) * 16}
        keywords |= {"indices": keywords["indices"].flatten(0, 1)[None]} if sparse else {}
    with torch.set_grad_enabled(trains):
        actual = hybridattn.latent_attention(q_nope, q_rope, kv, expand=bent, scale=SCALE, **keywords)
    assert bent.calls == 1
    torch.testing.assert_close(actual.view_as(expected), expected)
    if trains:
        learned = [rows, *bent.parameters()]
        torch.testing.assert_close(
            *(torch.autograd.grad(x.square().sum(), learned) for x in (actual, expected))
        )


def test_with_both_a_prompt_calls_the_module_and_a_decode_step_reads_the_matrix():
    (q_nope, q_rope, up), rows = inputs(1, 40), normal(1, 40, LATENT + ROPE)
    weight, calls = up.flatten(0, 1), []
    both = {"up_weight": weight, "expand": lambda latent: calls.append(latent) or latent @ weight.T}
    expected = definition(q_nope, q_rope, rows, up)
    for first in 0, 39:
        out = hybridattn.latent_attention(q_nope[:, first:], q_rope[:, first:], rows, scale=SCALE, **both)
        torch.testing.assert_close(out, expected[:, first:])
        assert len(calls) == 1


def test_a_callable_expands_fp8_rows():
    (q_nope, q_rope, up), slots = (x.float() for x in inputs(1, 9)), torch.arange(9)
    cache = torch.zeros(1, 9, hybridattn.fp8_row_bytes(LATENT, ROPE), dtype=torch.uint8)
    hybridattn.write_cache(cache, torch.randn(9, LATENT + ROPE), slots)
    weight = up.flatten(0, 1)
    actual = hybridattn.latent_attention(q_nope, q_rope, cache, expand=lambda x: x @ weight.T, scale=SCALE)
    assert_close(actual, attend(q_nope, q_rope, cache, up, form="absorbed"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"up_weight": None}, ValueError, "up-projection is missing"),
        ({"key_up": torch.zeros(HEADS, NOPE, LATENT)}, ValueError, "either up_weight"),
        ({"up_weight": torch.zeros(HEADS * NOPE, LATENT)}, ValueError, "up_weight must have 6"),
        ({"up_weight": torch.zeros(HEADS * 10, LATENT).half()}, TypeError, "up_weight must have dtype"),
        ({"up_weight": torch.zeros(HEADS * 10, 9)}, ValueError, "the up-projection takes 9"),
        ({"up_weight": None, "expand": torch.zeros(1)}, TypeError, "expand must be callable"),
        ({"up_weight": None, "expand": torch.clone}, ValueError, "expand must map latents"),
        ({"up_weight": None, "expand": torch.clone, "form": "absorbed"}, ValueError, "needs up_weight"),
        ({"form": "folded"}, ValueError, "form must be"),
        ({"q_rope": torch.zeros(1, 4, HEADS, ROPE)}, ValueError, "rope half must have shape"),
        ({"kv": torch.zeros(1, 5, LATENT + ROPE).double()}, TypeError, "kv must have dtype"),
        ({"sinks": torch.zeros(HEADS + 1)}, ValueError, "sinks must have shape"),
        (
            {"page_table": torch.tensor([[1]]), "seq_lens": torch.tensor([5])},
            ValueError,
            r"page_table\[0, 0\] is 1",
        ),
        ({"max_seq_len": 4}, ValueError, "a sequence has 5 keys"),
        ({"indices": torch.zeros(1, 4, 2).int()}, ValueError, "indices must have shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    arguments = {"q_nope": torch.zeros(1, 5, HEADS, NOPE), "q_rope": torch.zeros(1, 5, HEADS, ROPE)}
    arguments |= {"kv": torch.zeros(1, 5, LATENT + ROPE), "up_weight": torch.zeros(HEADS * 10, LATENT)}
    with pytest.raises(error, match=message):
        hybridattn.latent_attention(**{"scale": SCALE, "form": "expanded", **arguments, **change})


def test_no_queries():
    q_nope, q_rope, up = inputs(2, 0)
    units = torch.zeros(2, 0, 8, dtype=torch.int32)
    out = attend(q_nope, q_rope, normal(2, 4, LATENT + ROPE), up, indices=units, dense_below=8)
    assert out.shape == (2, 0, HEADS, VALUE)


def test_prompts_expand_and_decoding_absorbs():
    sizes = {"latent_dim": 512, "nope_dim": 128, "value_dim": 128}
    assert cost.choose_form(4096, 4096, **sizes) == "expanded"
    assert cost.choose_form(512, 32768, **sizes) == "expanded"
    assert cost.choose_form(8, 32768, **sizes) == "absorbed"
    assert cost.choose_form(1, 2, **sizes) == "absorbed"
