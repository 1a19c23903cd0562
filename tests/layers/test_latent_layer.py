import copy
import math
from unittest import mock

import pytest
import torch
from serving.tiny_hybrid import HIDDEN, TinyHybrid, mla_layer, sparse_layer
from support import assert_close
from torch.nn.functional import scaled_dot_product_attention

from hybridattn.cache import HybridCache
from hybridattn.nn import IndexerConfig, MultiHeadLatentAttention, Rope, Selection, Yarn
from hybridattn.ops.latent_attention import absorbed, expanded

YARN = Yarn(factor=8, original_length=32, mscale=1.0, mscale_all_dim=0.707)
FORMS = {
    "expanded": {"form": "expanded"},
    "absorbed": {"form": "absorbed"},
    "folded": {"form": "absorbed", "fold_values": True},
    "by cost": {"fold_values": True},
}


def rotate(x, positions, rope):
    """RoPE as a product of complex numbers, on [T,H,P]."""
    pairs = x.shape[-1] // 2
    first, second = (
        (x[..., :pairs], x[..., pairs:]) if rope.pairing == "halves" else (x[..., ::2], x[..., 1::2])
    )
    angles = positions[:, None, None] * rope.theta ** -(torch.arange(pairs).double() / pairs)
    return torch.view_as_real(torch.complex(first, second) * torch.exp(1j * angles)).flatten(-2)


def textbook(layer, x, positions, visible=None):
    """Keys and values for every head of one sequence [T,hidden], and PyTorch's attention."""
    tokens = len(x)
    q_nope, q_rope = layer.q_proj(x).view(tokens, 3, -1).split([5, layer.rope_dim], -1)
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([7, layer.rope_dim], -1)
    latent = latent / (latent.square().mean(-1, keepdim=True) + 1e-6).sqrt() * layer.kv_a_layernorm.weight
    k_nope, v = layer.kv_b_proj(latent).view(tokens, 3, -1).split([5, 3], -1)
    k_rope = k_rope[:, None].expand(-1, 3, -1)
    if layer.rope is not None:
        q_rope, k_rope = rotate(q_rope, positions, layer.rope), rotate(k_rope, positions, layer.rope)
    q, k, v = (
        y.transpose(0, 1) for y in (torch.cat([q_nope, q_rope], -1), torch.cat([k_nope, k_rope], -1), v)
    )
    causal = torch.ones(tokens, tokens).tril().bool()
    out = scaled_dot_product_attention(q, k, v, causal if visible is None else causal & visible)
    return layer.o_proj(out.transpose(0, 1).flatten(1))


def in_chunks(layer, x, positions, sizes):
    cache = HybridCache([layer.cache_spec], pages=8, page_size=3, max_sequences=1, dtype=x.dtype)
    sequence, outputs = cache.add(), []
    for chunk, places in zip(x.split(sizes, 1), positions.split(sizes, 1)):
        with cache.step({sequence: places[0]}) as batch:
            outputs.append(layer(chunk, cache=batch.layer(0), positions=places))
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"bias": True},
        {"rope": Rope(theta=50, pairing="halves")},
        {"rope": None, "rope_dim": 3},
        {"rope_dim": 0},
    ],
    ids=["neighbours", "halves", "unrotated", "no shared key"],
)
@torch.no_grad()
def test_every_form_is_the_textbook_function_whole_in_chunks_and_token_by_token(form, options):
    layer = mla_layer(**options, **FORMS[form]).double()
    layer.kv_a_layernorm.weight.normal_()
    x, positions = torch.randn(1, 17, HIDDEN).double(), 1000 + torch.arange(17)[None]
    expected = textbook(layer, x[0], positions[0])[None]
    for out in layer(x, positions=positions), *(in_chunks(layer, x, positions, n) for n in (1, [5, 1, 11])):
        torch.testing.assert_close(out, expected, rtol=0, atol=1e-10)
    assert (layer._folded is not None) == ("fold_values" in FORMS[form])


@pytest.mark.parametrize("form", list(FORMS)[1:])
@torch.no_grad()
def test_forms_agree_with_query_compression_yarn_and_an_output_gate(form):
    options = {"query_rank": 9, "rope": Rope(yarn=YARN), "output_gate": True}
    expanded, layer = (
        mla_layer(**options, form="expanded").double(),
        mla_layer(**options, **FORMS[form]).double(),
    )
    layer.load_state_dict(expanded.state_dict())
    x, positions = torch.randn(1, 17, HIDDEN).double(), 77 + torch.arange(17)[None]
    for sizes in 1, [5, 1, 11]:
        out = in_chunks(layer, x, positions, sizes)
        torch.testing.assert_close(out, expanded(x, positions=positions), rtol=0, atol=1e-10)


@pytest.mark.parametrize(("mscale", "scale"), [(1.0, 0.135234), (0.707, 0.114721)])
def test_the_softmax_scale_comes_from_the_expanded_width_and_yarn(mscale, scale):
    yarn = Yarn(factor=40, original_length=4096, mscale=mscale, mscale_all_dim=mscale)
    assert MultiHeadLatentAttention(4, heads=1, rope=Rope(yarn=yarn)).scale == pytest.approx(scale, abs=1e-6)
    assert yarn.amplitude == 1


@pytest.mark.parametrize(("pairing", "score"), [("halves", 0.841471), ("neighbours", 0.0)])
@pytest.mark.parametrize("offset", [0, 10**8])
def test_rope_pairings_at_any_position(pairing, score, offset):
    rotation = Rope(pairing=pairing).at(torch.tensor([[1, 0]]) + offset, 4, torch.float32)
    q, k = rotation.apply(torch.eye(4)[[0, 2]].view(1, 2, 1, 4)).view(2, 4)
    assert float(q @ k) == pytest.approx(score, abs=1e-6)


def test_a_mixed_step_expands_its_long_chunks_and_absorbs_the_rest(monkeypatch):
    model = TinyHybrid("mla")
    cache = model.cache(pages=64, max_sequences=5)
    history = {cache.add(): list(range(length)) for length in (30, 9, 0, 0, 0)}
    model.feed(cache, {sequence: tokens for sequence, tokens in history.items() if tokens})
    new, calls = dict(zip(history, ([1], [2], [3] * 20, [4] * 22, [5] * 40))), []

    def spy(module, name):
        op = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda q, *a, **k: calls.append((name, q[0].shape[1])) or op(q, *a, **k)
        )

    spy(absorbed, "mla"), spy(expanded, "attention")
    outputs = model.feed(cache, new)
    assert calls == [("mla", 2), ("attention", 42), ("attention", 40)]
    for sequence, out in outputs.items():
        model.expect_fresh(out, history[sequence] + new[sequence])


def test_the_folded_projection_follows_its_weights():
    layer, x = mla_layer(**FORMS["folded"]).double(), torch.randn(1, 5, HIDDEN).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, fused=True)

    def train():
        layer(x).sum().backward()
        assert layer.kv_b_proj.weight.grad.any()
        optimizer.step()

    changes = (
        lambda: layer.load_state_dict(mla_layer().state_dict()),
        lambda: layer.o_proj.weight.detach().mul_(2),
        lambda: layer.half().double(),
        lambda: (layer.kv_b_proj.weight.data.mul_(2), layer.eval()),
        train,
    )
    for change in changes:
        change()
        with torch.inference_mode():
            assert_close(layer(x)[0], textbook(layer, x[0], torch.arange(5)))


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_an_adapter_on_the_up_projection_counts_in_every_form(form):
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + x[..., :1]

    layer, x = mla_layer(**FORMS[form]), torch.randn(1, 5, HIDDEN).double()
    layer.kv_b_proj = Adapted(7, 24, bias=False)
    assert_close(layer.double()(x)[0], textbook(layer, x[0], torch.arange(5)))


@pytest.mark.parametrize("wrapper", ["linear", "bias", "hook"])
@torch.no_grad()
def test_decoding_absorbs_a_wrapped_up_projection_only_where_a_matrix_is_right(wrapper):
    layer, x, positions = mla_layer(), torch.randn(1, 6, HIDDEN), torch.arange(6)[None]
    layer.kv_b_proj = torch.nn.Sequential(torch.nn.Linear(7, 24, bias=wrapper == "bias"))
    if wrapper == "hook":
        layer.kv_b_proj.register_forward_hook(lambda _module, _inputs, out: out.tanh())
    for _ in range(2):
        with mock.patch.object(absorbed, "mla", wraps=absorbed.mla) as mla:
            out = in_chunks(layer, x, positions, 1)
        assert mla.call_count == (6 if wrapper == "linear" else 0)
        assert_close(out[0], textbook(copy.deepcopy(layer).double(), x[0].double(), positions[0]))
        layer.kv_b_proj[0].weight.data.neg_()


def test_a_sparse_layer_trains_its_wrapped_up_projection_and_its_indexer():
    plain, x = sparse_layer(), torch.randn(2, 12, HIDDEN)
    hooked = copy.deepcopy(plain)
    hooked.kv_b_proj.register_forward_hook(lambda *_: None)
    results = []
    for layer in hooked, plain:
        out, loss = layer(x, return_indexer_loss=True)
        results.append([out, *torch.autograd.grad(out.square().sum() + loss, list(layer.parameters()))])
    assert_close(*results, 1e-4)


@pytest.mark.parametrize("block_size", [1, 3])
@torch.no_grad()
def test_sparse_and_shared_layers_attend_to_the_best_units(block_size):
    layer, shared = sparse_layer(topk=2, block_size=block_size).double(), mla_layer(indexer="shared").double()
    x, positions = torch.randn(1, 18, HIDDEN).double(), torch.arange(18)
    q, k, weights = (y[0] for y in layer.indexer(x, x, positions[None]))
    scores = (
        (weights[..., None] * (q @ k.T).relu()).sum(1).masked_fill(positions[:, None] < positions, -math.inf)
    )
    best = scores.view(18, -1, block_size).amax(-1).topk(2).indices
    visible = (positions // block_size == best[..., None]).any(1)

    out, selection = layer(x, return_selection=True)
    assert_close(out[0], textbook(layer, x[0], positions, visible))
    assert_close(shared(x, selection=selection)[0], textbook(shared, x[0], positions, visible))
    assert_close(in_chunks(layer, x, positions[None], [4, 1, 13]), out)


def test_a_selection_made_by_hand_is_followed_from_the_first_token():
    layer, x = mla_layer(indexer="shared").double(), torch.randn(1, 4, HIDDEN).double()
    only_itself = Selection(torch.arange(4).view(1, 4, 1).repeat(1, 1, 8))
    assert_close(
        layer(x, selection=only_itself)[0], textbook(layer, x[0], torch.arange(4), torch.eye(4).bool())
    )


def test_the_indexer_learns_from_its_own_loss_alone():
    layer, x = sparse_layer(topk=6, query_rank=9), torch.randn(4, 12, HIDDEN, requires_grad=True)
    indexer = {name for name, _ in layer.named_parameters() if name.startswith("indexer.")}

    def reached(loss):
        layer.zero_grad()
        loss.backward(retain_graph=True)
        return {name for name, parameter in layer.named_parameters() if parameter.grad is not None}

    out, first_loss = layer(x, return_indexer_loss=True)
    assert reached(first_loss) == indexer and x.grad is None
    assert reached(out.sum()) == set(layer.state_dict()) - indexer
    optimizer = torch.optim.Adam(layer.indexer.parameters(), lr=0.01)
    for _ in range(20):
        reached(loss := layer(x, return_indexer_loss=True)[1])
        optimizer.step()
    assert loss < first_loss / 2


def test_the_indexer_loss_of_a_pack_is_that_of_its_sequences():
    layer, x = sparse_layer(topk=2, block_size=2).double(), torch.randn(3, 7, HIDDEN).double()
    packed = layer(x.view(1, 21, -1), cu_seqlens=torch.tensor([0, 7, 14, 21]), return_indexer_loss=True)[1]
    assert_close(packed, layer(x, return_indexer_loss=True)[1])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: mla_layer(rope_dim=5), ValueError, "rope_dim must be even"),
        (lambda: mla_layer(rope_dim=-2), ValueError, "rope_dim must be at least"),
        (lambda: mla_layer(rope="halves"), TypeError, "rope must be a Rope"),
        (lambda: mla_layer(form="folded"), ValueError, "form must be"),
        (lambda: mla_layer(indexer=True), ValueError, "indexer must be"),
        (lambda: sparse_layer(form="expanded"), ValueError, "always absorbed"),
        (lambda: mla_layer(indexer=IndexerConfig(head_dim=4)), ValueError, "below the rope_dim"),
        (lambda: Rope(pairing="interleaved"), ValueError, "pairing must be"),
        (lambda: Yarn(factor=0, original_length=8), ValueError, "factor must be positive"),
    ],
)
def test_bad_options_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("indexer", "keywords", "error", "message"),
    [
        ("shared", {}, ValueError, "selection is required"),
        ("shared", {"selection": torch.zeros(1, 4, 2).int()}, TypeError, "must be a Selection"),
        (None, {"selection": Selection(torch.zeros(1, 4, 2).int())}, ValueError, "dense layer"),
        (
            "shared",
            {"selection": Selection(torch.zeros(1, 5, 2).int())},
            ValueError,
            "is for tokens of shape",
        ),
        (None, {"return_indexer_loss": True}, ValueError, "needs a layer with an indexer"),
        (None, {"positions": torch.zeros(1, 1).int()}, ValueError, "positions must have shape"),
        (None, {"cu_seqlens": torch.tensor([0, 2, 9])}, ValueError, "cu_seqlens"),
    ],
)
def test_bad_calls_are_refused(indexer, keywords, error, message):
    with pytest.raises(error, match=message):
        mla_layer(indexer=indexer)(torch.randn(1, 4, HIDDEN), **keywords)
