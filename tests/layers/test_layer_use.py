"""What holds for every layer: stored keys, packing, gradients, autocast and compilation."""

import copy
import pickle

import pytest
import torch
from serving.tiny_hybrid import HIDDEN, TinyHybrid, gdn_layer, gqa_layer, kda_layer, mla_layer, sparse_layer
from support import assert_close
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from hybridattn.nn import Rope, Yarn

LAYERS = {
    "kda": kda_layer,
    "bounded kda": lambda: kda_layer(lower_bound=-5.0, low_rank_gates=False),
    "gdn": gdn_layer,
    "fused gdn": lambda: gdn_layer(fused_projections=True),
    "gqa": lambda: gqa_layer(qk_norm="offset", output_gate=True, rope_dim=4, window=6, sinks=True),
    "mla": lambda: mla_layer(query_rank=9, rope=Rope(yarn=Yarn(factor=4, original_length=16))),
    "absorbed mla": lambda: mla_layer(form="absorbed", fold_values=True, output_gate=True),
    "sparse": lambda: sparse_layer(topk=2, block_size=2),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)

KDA_KEYS = {
    "q_proj.weight": (10, 12),
    "k_proj.weight": (10, 12),
    "v_proj.weight": (10, 12),
    "conv1d.weight": (30, 1, 4),
    "forget_gate.dt_bias": (10,),
    "forget_gate.A_log": (2,),
    "b_proj.weight": (2, 12),
    "o_norm.weight": (5,),
    "o_proj.weight": (12, 10),
}
LOW_RANK_GATE_KEYS = {
    "forget_gate.f_a_proj.weight": (5, 12),
    "forget_gate.f_b_proj.weight": (10, 5),
    "g_a_proj.weight": (5, 12),
    "g_b_proj.weight": (10, 5),
}
MLA_KEYS = {
    "kv_a_proj_with_mqa.weight": (13, 12),
    "kv_a_layernorm.weight": (7,),
    "kv_b_proj.weight": (24, 7),
    "o_proj.weight": (12, 9),
}
OPTIONAL_MLA_KEYS = {
    "q_a_proj.weight": (4, 12),
    "q_a_proj.bias": (4,),
    "q_a_layernorm.weight": (4,),
    "q_b_proj.weight": (33, 4),
    "kv_a_proj_with_mqa.bias": (13,),
    "o_proj.bias": (12,),
    "g_proj.weight": (3, 12),
    "indexer.wq_b.weight": (128, 4),
    "indexer.wk.weight": (8, 12),
    "indexer.k_norm.weight": (8,),
    "indexer.k_norm.bias": (8,),
    "indexer.weights_proj.weight": (16, 12),
}
GQA_KEYS = {
    "q_proj.weight": (96, 12),
    "k_proj.weight": (16, 12),
    "v_proj.weight": (16, 12),
    "o_proj.weight": (12, 48),
    "o_proj.bias": (12,),
    "q_norm.weight": (8,),
    "k_norm.weight": (8,),
    "sinks": (6,),
}


def test_state_dict_keys_are_a_stored_format():
    def stored(layer):
        with torch.no_grad():
            layer(torch.randn(1, 2, HIDDEN))
        return {key: tuple(tensor.shape) for key, tensor in layer.state_dict().items()}

    full_rank = {"forget_gate.f_proj.weight": (10, 12), "g_proj.weight": (10, 12)}
    assert stored(kda_layer()) == KDA_KEYS | LOW_RANK_GATE_KEYS
    assert stored(kda_layer(low_rank_gates=False)) == KDA_KEYS | full_rank
    assert stored(mla_layer(form="absorbed", fold_values=True)) == MLA_KEYS | {"q_proj.weight": (33, 12)}
    assert stored(sparse_layer(query_rank=4, bias=True, output_gate=True)) == MLA_KEYS | OPTIONAL_MLA_KEYS
    common = {"A_log": (4,), "dt_bias": (4,), "conv1d.weight": (32, 1, 4)}
    common |= {"norm.weight": (3,), "out_proj.weight": (12, 12)}
    apart = {
        f"in_proj_{name}.weight": (rows, 12) for name, rows in [("qkv", 32), ("z", 12), ("b", 4), ("a", 4)]
    }
    assert stored(gdn_layer()) == common | apart
    fused = {"in_proj_qkvz.weight": (44, 12), "in_proj_ba.weight": (8, 12)}
    assert stored(gdn_layer(fused_projections=True)) == common | fused
    assert stored(gqa_layer(qk_norm="rms", output_gate=True, sinks=True, output_bias=True)) == GQA_KEYS


def with_gradients(layer, out, x):
    loss = (out * torch.linspace(-1, 1, out.numel()).view(out.shape)).sum()
    weights = [value for name, value in layer.named_parameters() if "indexer" not in name]
    return out, *torch.autograd.grad(loss, [x, *weights])


@every_layer
def test_a_pack_equals_its_sequences_in_outputs_and_gradients(make):
    layer, lengths = make(), [1, 9, 0, 2, 70]
    exact, x = copy.deepcopy(layer).double(), torch.randn(1, sum(lengths), HIDDEN, requires_grad=True)
    packed = layer(x, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0))
    apart = torch.cat([exact(part) for part in x.double().split(lengths, 1)], 1)
    assert_close(packed, apart)
    assert_close(with_gradients(layer, packed, x), with_gradients(exact, apart, x), 1e-4)


@every_layer
def test_nothing_crosses_a_boundary_of_a_pack(make):
    layer, bounds = make(), torch.tensor([0, 5, 11, 14], dtype=torch.int32)
    x = torch.randn(1, 14, HIDDEN, requires_grad=True)
    middle = layer(x, cu_seqlens=bounds)[:, 5:11]
    (gradient,) = torch.autograd.grad(middle.sum(), x)
    assert gradient[0].any(1).tolist() == [False] * 5 + [True] * 6 + [False] * 3
    poisoned = torch.full_like(x, torch.nan).index_copy(1, torch.arange(5, 11), x[:, 5:11])
    assert_close(layer(poisoned, cu_seqlens=bounds)[:, 5:11], middle)


@every_layer
@pytest.mark.parametrize("bounds", [None, [0, 4, 9]])
def test_vmap_and_func_grad_equal_a_loop(make, bounds):
    layer, x = make(), torch.randn(3, 1, 9, HIDDEN, requires_grad=True)
    keywords = {"cu_seqlens": bounds and torch.tensor(bounds)}
    mapped = x + torch.vmap(lambda sample: layer(sample, **keywords))(x)
    looped = x + torch.stack([layer(sample, **keywords) for sample in x])
    assert_close(with_gradients(layer, mapped, x), with_gradients(layer, looped, x), 1e-4)

    def loss(weights, sample):
        return torch.func.functional_call(layer, weights, sample, keywords).square().sum()

    weights = {name: value for name, value in layer.named_parameters() if "indexer" not in name}
    for_each_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weights, x.detach())
    for n, sample in enumerate(x):
        expected = torch.autograd.grad(loss(weights, sample), list(weights.values()))
        assert_close([gradient[n] for gradient in for_each_sample.values()], expected, 1e-4)


@every_layer
def test_a_trace_serves_other_boundaries_and_fake_tensors_leave_nothing_behind(make):
    layer, x = make().requires_grad_(False), torch.randn(1, 9, HIDDEN)

    def run(weights, x, bounds):
        return torch.func.functional_call(layer, weights, x, {"cu_seqlens": bounds})

    weights, other = dict(layer.named_parameters()), torch.tensor([0, 1, 9])
    traced = make_fx(run, tracing_mode="fake")(weights, x, torch.tensor([0, 4, 9]))
    assert_close(traced(weights, x, other), layer(x, cu_seqlens=other))


def test_a_delta_layer_continues_wherever_it_is_cut():
    model, tokens = TinyHybrid("kda", dtype=torch.float32), torch.randint(32, (130,)).tolist()
    cache = model.cache(pages=200, max_sequences=5)
    cuts = {cache.add(): cut for cut in (1, 2, 63, 64, 65)}
    model.feed(cache, {sequence: tokens[:cut] for sequence, cut in cuts.items()})
    for out in model.feed(cache, {sequence: tokens[cut:] for sequence, cut in cuts.items()}).values():
        model.expect_fresh(out, tokens)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_a_new_delta_layer_remembers_for_10_to_1000_tokens(lower_bound):
    memory = -1 / kda_layer(heads=64, lower_bound=lower_bound).forget_gate(torch.zeros(1, 1, HIDDEN))
    assert 9.9 < memory.min() < 12 and 800 < memory.max() < 1001


@every_layer
def test_views_copies_and_meta_loading_change_nothing(make):
    layer, x = make().requires_grad_(False), torch.randn(HIDDEN, 9, 2).permute(2, 1, 0)
    with torch.device("meta"):
        late = make()
    late.to_empty(device="cpu").load_state_dict(layer.state_dict())
    expected = layer(x.contiguous())
    for twin in layer, late, pickle.loads(pickle.dumps(layer)):
        assert_close(twin(x), expected)


@pytest.mark.parametrize("name", list(LAYERS)[:-1])
def test_autocast_trains_in_bfloat16(name):
    layer, x = LAYERS[name](), torch.randn(2, 20, HIDDEN, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    assert out.dtype is torch.bfloat16
    # A layer rounds to bfloat16 about ten times on the way forward, and as often on the way back.
    assert_close(with_gradients(layer, out, x)[:2], with_gradients(layer, layer(x), x)[:2], 0.03)


def test_autocast_serves_from_a_bfloat16_cache_and_names_a_wrong_one():
    model = TinyHybrid("kda", "mla", sparse_layer(topk=64), dtype=torch.float32)
    tokens, cache = list(range(12)), model.cache(dtype=torch.bfloat16)
    sequence = cache.add()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [model.feed(cache, {sequence: part})[sequence] for part in (tokens[:11], tokens[11:])]
        with pytest.raises(TypeError, match=r"make it with dtype=torch\.bfloat16"):
            model.serve(model.cache(), tokens)
    assert_close(torch.cat(outputs), model.alone(tokens), 6e-3)


def test_backward_through_a_cache_is_an_error_not_a_wrong_gradient():
    model = TinyHybrid("kda", dtype=torch.float32).requires_grad_()
    cache = model.cache()
    (out,) = model.feed(cache, {cache.add(): [1, 2]}).values()
    with pytest.raises(RuntimeError, match="train without a cache"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["kda", "gqa", "mla", "sparse"])
def test_training_compiles_to_one_graph(name):
    torch.compiler.reset()
    layer, x = LAYERS[name](), torch.randn(1, 14, HIDDEN, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for bounds in torch.tensor([[0, 5, 14], [0, 13, 14]]):
        outputs = compiled(x, cu_seqlens=bounds), layer(x, cu_seqlens=bounds)
        assert_close(*(with_gradients(layer, out, x) for out in outputs), 1e-4)


@torch.no_grad()
def test_serving_compiles_once_with_buffers():
    torch.compiler.reset()
    model, counter = (
        TinyHybrid("kda", "sparse", "gdn", "gqa", dtype=torch.float32),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    cache = model.cache(max_drafts=2)
    buffers = cache.buffers(tokens=12, sequences=2, max_length=32)
    history = {cache.add(): [], cache.add(): []}
    for counts in (9, 3), (1, 1), (3, 7):
        new = {sequence: torch.randint(32, (count,)).tolist() for sequence, count in zip(history, counts)}
        with cache.step(new, drafts=dict.fromkeys(new, 1), buffers=buffers) as batch:
            outputs = compiled(batch.tokens, batch)[0, : sum(counts)].split(counts)
        cache.rollback(dict.fromkeys(new, 1))
        for (sequence, tokens), out in zip(new.items(), outputs):
            model.expect_fresh(out, history[sequence] + tokens)
            history[sequence] += tokens[:-1]
    assert counter.frame_count == 1


@pytest.fixture
def compile_for_any_size():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    # Otherwise sizes that happen to be equal in the first call are assumed to stay equal.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        yield lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    assert counter.frame_count == 1


def test_new_sizes_compile_nothing_without_a_cache(compile_for_any_size):
    model = TinyHybrid("kda", "mla", "sparse", dtype=torch.float32)
    compiled = compile_for_any_size(model)
    for shape in (2, 9), (3, 14), (2, 33):
        tokens = torch.randint(32, shape)
        assert_close(compiled(tokens), model(tokens))


@torch.no_grad()
def test_new_sizes_compile_nothing_in_decoding(compile_for_any_size):
    model = TinyHybrid("kda", "mla", "gdn", "gqa", dtype=torch.float32)
    compiled = compile_for_any_size(model)
    cache, history = model.cache(pages=64, max_sequences=8, checkpoints=0), {}
    for size in range(1, 6):
        sequence = cache.add()
        history[sequence] = [size] * (7 + 3 * size)
        model.feed(cache, {sequence: history[sequence]})
        if size < 2:
            continue
        with cache.step(dict.fromkeys(history, (9,))) as batch:
            out = compiled(batch.tokens, batch)[0]
        history = {sequence: [*tokens, 9] for sequence, tokens in history.items()}
        model.expect_fresh(out[:1], history[0])
