"""`index_scores` and `indexer_kl_loss`: values, gradients, layouts and memory."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    VIEWS,
    Ops,
    as_views,
    assert_close,
    assert_same_bits,
    differentiable,
    exact,
    fp8_rows,
    gradients,
    ints,
    sparse_inputs,
    without,
)
from torch.utils._python_dispatch import TorchDispatchMode

import hybridattn
from hybridattn.backends.records import fields_of, flatten
from hybridattn.ops.indexer_loss import tiles as training_tiles
from hybridattn.ops.indexer_loss.records import Scoring
from hybridattn.ops.rows.records import Keys, Layout, Queries, Selection, Visibility

CPU = Ops("cpu")
LAYOUTS = {
    "flat": {"queries": (2, 7), "keys": [19, 7]},
    "paged": {"queries": (2, 7), "keys": [17, 8], "page_size": 8},
    "packed": {"queries": [5, 0, 9], "keys": [5, 3, 26]},
    "packed and paged": {"queries": [1, 6, 0, 4], "keys": [1, 9, 0, 30], "page_size": 4},
}
OPTIONS = {
    "not causal": {"causal": False},
    "seq_starts": {"seq_starts": ints([11, 2])},
    "positions": {"positions": ints([[18, 0, 3, 3, 9, 1, 17], [6, 5, 4, 0, 0, 0, 0]])},
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(training_tiles, "_CPU_TILE", 1500)


def attention_inputs(queries, keys, topk=6, **options):
    return without(sparse_inputs(queries, keys, topk, **options), "value_dim", "return_lse")


def score_inputs(queries, keys, **options):
    inputs = attention_inputs(queries, keys, **options)
    weights = torch.randn(inputs["q"].shape[:3])
    return {**without(inputs, "kv", "scale"), "k": inputs["kv"], "weights": weights}


def loss_inputs(queries, keys, **options):
    inputs = attention_inputs(queries, keys, **options)
    return {**inputs, "scores": torch.randn(inputs["indices"].shape), "reduction": "none"}


@pytest.mark.parametrize("block_size", [1, 3, 64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_float64(layout, block_size):
    inputs = score_inputs(**LAYOUTS[layout], block_size=block_size)
    CPU.check("index_scores", inputs)
    CPU.check_gradients("index_scores", inputs)
    inputs = loss_inputs(**LAYOUTS[layout], block_size=block_size)
    CPU.check("indexer_kl_loss", inputs)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_narrow_inputs_are_summed_in_float32(dtype):
    inputs = score_inputs(**LAYOUTS["paged"], dtype=dtype)
    CPU.check("index_scores", inputs, tolerance=1e-5)
    CPU.check_gradients("index_scores", inputs)
    CPU.check("indexer_kl_loss", loss_inputs(**LAYOUTS["paged"], dtype=dtype), tolerance=1e-5)


@pytest.mark.parametrize("option", OPTIONS)
def test_visibility_options(option):
    inputs = {**score_inputs(**LAYOUTS["flat"], block_size=2), **OPTIONS[option]}
    CPU.check("index_scores", inputs)
    CPU.check_gradients("index_scores", inputs)
    CPU.check("indexer_kl_loss", {**loss_inputs(**LAYOUTS["flat"], block_size=2), **OPTIONS[option]})


@pytest.mark.parametrize(
    "option",
    [{"window": 5}, {"sinks": torch.tensor([3, -torch.inf, 0, 9])}, {"sinks": torch.full([4], 99.0)}],
)
def test_target_follows_window_and_sinks(option):
    CPU.check("indexer_kl_loss", {**loss_inputs(**LAYOUTS["flat"]), **option})


def test_target_reads_pairs_and_fp8_rows():
    inputs = loss_inputs((1, 5), [12])
    rows, numbers = fp8_rows(14, 32, 16)
    wanted = exact("indexer_kl_loss", {**inputs, "kv": numbers[None]})
    for kv in (rows[None], numbers[None].split([32, 16], -1)):
        assert_close(hybridattn.indexer_kl_loss(**{**inputs, "kv": kv}), wanted)


@settings(max_examples=15)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 12)), min_size=1, max_size=4),
    topk=st.integers(1, 9),
    block_size=st.integers(1, 5),
    page_size=st.sampled_from([None, 1, 4]),
    view=st.sampled_from(VIEWS),
)
def test_any_shape_and_stride(lengths, topk, block_size, page_size, view):
    torch.manual_seed(0)
    queries, keys = [new for new, _ in lengths], [new + cached for new, cached in lengths]
    inputs = score_inputs(queries, keys, topk=topk, block_size=block_size, page_size=page_size)
    CPU.check("index_scores", as_views(inputs, view))
    CPU.check_gradients("index_scores", as_views(inputs, view))


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
def test_worked_example(backend_name):
    """Keys 1 and 3 score 1 and 3. Two heads attend (1/4, 3/4) and (1/2, 1/2), so the target is (3/8, 5/8)."""
    ops, indices = Ops(backend_name), ints([[[0, -1, 1]]])
    k = torch.tensor([[[1.0], [3.0]]])
    scores = ops.index_scores(torch.tensor([[[[2.0], [-1.0]]]]), k, torch.tensor([[[0.5, 7.0]]]), indices)
    assert scores.tolist() == [[[1, -torch.inf, 3]]]
    q = torch.tensor([[[[math.log(3) / 2], [0.0]]]], requires_grad=True)
    loss = ops.indexer_kl_loss(scores.requires_grad_(), q, k, indices, scale=1)
    first = 1 / (1 + math.e**2)
    assert_close(loss, 3 / 8 * math.log(3 / 8 / first) + 5 / 8 * math.log(5 / 8 / (1 - first)))
    loss.backward()
    assert_close(scores.grad, [first - 3 / 8, 0, 3 / 8 - first])
    assert q.grad is None


@pytest.mark.parametrize("block_size", [1, 4])
def test_index_topk_keeps_the_units_that_score_best(block_size):
    q, k, weights = torch.randn(1, 3, 16, 8), torch.randn(1, 40, 8), torch.randn(1, 3, 16)
    every_unit = torch.arange(40 // block_size).expand(1, 3, -1)
    best = hybridattn.index_scores(q, k, weights, every_unit, block_size=block_size).topk(5).indices
    assert hybridattn.index_topk(q, k, weights, 5, block_size=block_size).tolist() == best.sort()[0].tolist()


def test_padding_queries_add_nothing_to_the_loss_or_the_gradients():
    q, k, weights = torch.randn(1, 3, 2, 4), torch.randn(1, 3, 4), torch.randn(1, 3, 2)
    q[0, 2], weights[0, 2], k[0, 0] = torch.nan, torch.nan, torch.nan
    indices = torch.tensor([[[1, 2], [2, 1], [-1, 2**62]]])

    def loss(q, k, weights):
        selection = {"indices": indices[:, : q.shape[1]], "causal": False}
        return hybridattn.indexer_kl_loss(
            hybridattn.index_scores(q, k, weights, **selection), q, k, scale=1, **selection
        )

    padded, real = {"q": q, "k": k, "weights": weights}, {"q": q[:, :2], "k": k, "weights": weights[:, :2]}
    assert_close(loss(**padded), loss(**real))
    found, wanted = (gradients(loss, inputs, [torch.ones(())]) for inputs in (padded, real))
    assert_close(found["k"], wanted["k"])
    assert not found["k"][0, 0].any() and not found["q"][0, 2].any() and not found["weights"][0, 2].any()


def test_no_keys_at_all_give_a_zero_loss():
    q, k, indices = torch.randn(1, 2, 2, 4), torch.zeros(1, 0, 4), ints([[[0], [-1]]])
    scores = hybridattn.index_scores(q, k, torch.ones(1, 2, 2), indices)
    assert scores.isneginf().all()
    assert hybridattn.indexer_kl_loss(scores, q, k, indices, scale=1) == 0


def test_autocast_and_repeats_change_no_bit():
    inputs = score_inputs(**LAYOUTS["flat"])
    seeds = [torch.randn(inputs["indices"].shape)]
    plain = hybridattn.index_scores(**inputs), gradients(hybridattn.index_scores, inputs, seeds)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(
            (hybridattn.index_scores(**inputs), gradients(hybridattn.index_scores, inputs, seeds)), plain
        )


def test_a_second_derivative_raises():
    inputs = differentiable(score_inputs((1, 3), [9]))
    loss = hybridattn.index_scores(**inputs).exp().sum()
    (gradient,) = torch.autograd.grad(loss, inputs["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()


def test_opcheck_and_one_compiled_graph():
    q, k, weights = differentiable((torch.randn(1, 4, 2, 8), torch.randn(1, 9, 8), torch.randn(1, 4, 2)))
    indices = torch.randint(6, (1, 4, 3))
    rows = Keys(k.detach()[:, :, None].requires_grad_())
    call = Scoring(Queries(q), rows, Layout(), Visibility(), Selection(indices), weights)
    arguments = (*flatten(fields_of(Scoring), call), "cpu")
    torch.library.opcheck(torch.ops.hybridattn.index_scores.default, arguments)
    scores_of, loss_of = hybridattn.index_scores, hybridattn.indexer_kl_loss

    def loss(q, k, weights):
        return loss_of(scores_of(q, k, weights, indices), q, k, indices, scale=1)

    inputs, seeds = {"q": q, "k": k, "weights": weights}, [torch.ones(())]
    compiled = gradients(torch.compile(loss, fullgraph=True, backend="aot_eager"), inputs, seeds)
    assert_close(compiled.values(), gradients(loss, inputs, seeds).values())


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "hybridattn":  # Look inside our own ops too.
            with self:
                return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


def test_no_tensor_is_larger_than_the_selection(monkeypatch):
    tokens, topk = 512, 64
    monkeypatch.setattr(training_tiles, "_CPU_TILE", tokens * topk // 2)
    q, k, weights = differentiable([torch.randn(1, tokens, *shape) for shape in ((4, 8), (8,), (4,))])
    indices = torch.randint(tokens, (1, tokens, topk))
    with LargestTensor() as largest:
        scores = hybridattn.index_scores(q, k, weights, indices)
        hybridattn.indexer_kl_loss(scores, q, k, indices, scale=1).backward()
    assert largest.numbers == tokens * topk


def test_the_loss_teaches_an_indexer_the_attention_pattern():
    q, kv = 2 * torch.randn(1, 24, 1, 4), torch.randn(1, 24, 4)
    indices = torch.arange(24).expand(1, 24, 24)
    learned = differentiable((torch.randn(1, 24, 4, 8), torch.randn(1, 24, 8), torch.randn(1, 24, 4) / 4))
    optimiser, losses = torch.optim.Adam(learned, lr=0.1), []
    for _ in range(30):
        loss = hybridattn.indexer_kl_loss(hybridattn.index_scores(*learned, indices), q, kv, indices, scale=1)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert 0 <= losses[-1] < losses[0] / 10


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": torch.zeros(2, 7, 5)}, "scores"),
        ({"indices": torch.zeros(2, 7, 6)}, "indices"),
        ({"seq_lens": ints([99, 8])}, "seq_lens"),
        ({"page_table": torch.full((2, 5), 50)}, "page_table"),
        ({"block_size": 0}, "block_size"),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_bad_arguments_are_named(change, message, backend_name):
    with pytest.raises((ValueError, TypeError), match=message):
        Ops(backend_name).indexer_kl_loss(**{**loss_inputs(**LAYOUTS["paged"]), **change})
