"""A bad argument raises an error that names it, before anything is written."""

import re

import numpy as np
import pytest
import torch
from op_cases import ALL_OPS, ATTENTION_MAKERS, outcome, sample
from support import WRITTEN, assert_same_bits, copy_of, ints, kda_inputs, map_tensors, tensors_in, without

import hybridattn

PAGED = ["mla", "sparse_mla", "index_topk"]
KEYED = ["attention", *PAGED]
UPDATES = ["kda_update", "causal_conv1d_update"]
PACKED = ["kda", "kda_summary", "causal_conv1d", "pool_tokens", *UPDATES, *KEYED]


def assert_refused(ops, name, inputs, changes, argument, error=ValueError):
    before = copy_of(inputs)
    with pytest.raises(error, match=rf"\b{re.escape(argument)}\b"):
        getattr(ops, name)(**{**inputs, **changes})
    assert_same_bits(inputs, before)


def full_sample(name):
    """Packed sequences of 2 and 3 tokens, each behind 15 cached ones, with every optional tensor."""
    inputs = sample(name, [2, 3])
    if name in KEYED:
        inputs.update(seq_starts=ints([0, 1]), positions=ints([[15, 16, 15, 16, 17]]))
    return inputs


def tensor_arguments(inputs):
    return [argument for argument, value in inputs.items() if tensors_in(value)]


def cases(*rows):
    return [
        pytest.param(name, argument, value, id=f"{name}-{argument}-{index}")
        for names, argument, values in rows
        for name in names
        for index, value in enumerate(values)
    ]


@pytest.mark.parametrize("name", ALL_OPS)
def test_a_wrong_type_or_dtype(ops, name):
    inputs = full_sample(name)
    for argument in tensor_arguments(inputs):
        for spoil in (
            lambda x: x.cpu().numpy(),
            lambda x: x.to(torch.int16),
            lambda x: x.to(torch.complex64),
        ):
            assert_refused(
                ops, name, inputs, {argument: map_tensors(spoil, inputs[argument])}, argument, TypeError
            )


@pytest.mark.parametrize("name", ALL_OPS)
def test_a_wrong_number_of_axes(ops, name):
    inputs = full_sample(name)
    for argument in tensor_arguments(inputs):
        scalar = map_tensors(lambda x: x.flatten()[0], inputs[argument])
        assert_refused(ops, name, inputs, {argument: scalar}, argument, (ValueError, TypeError))
        if (name, argument) not in {("gated_rms_norm", "x"), ("merge_attention", "outputs")}:  # Of any rank.
            deeper = map_tensors(lambda x: x[None, None], inputs[argument])
            assert_refused(ops, name, inputs, {argument: deeper}, argument)


@pytest.mark.parametrize("name", ALL_OPS)
def test_a_tensor_on_another_device(ops, name):
    inputs = full_sample(name)
    leader = (
        "k"
        if name in ("kda", "kda_update")
        else WRITTEN[name]
        if name == "write_cache"
        else next(iter(inputs))
    )
    for argument in tensor_arguments(without(inputs, leader)):
        assert_refused(
            ops, name, inputs, {argument: map_tensors(lambda x: x.to("meta"), inputs[argument])}, argument
        )


# Axes whose size no other argument fixes.
FREE_AXES = {
    "kda_summary": {("v", 3)},
    "kda_gate": {("raw", 0), ("raw", 1)},
    "kda_update": {("states", 0)},
    "causal_conv1d_update": {("histories", 0)},
    "attention": {("v", 3)},
    "mla": {("kv", 0), ("kv", 1), ("page_table", 1)},
    "sparse_mla": {("kv", 0), ("kv", 1), ("page_table", 1), ("indices", 2)},
    "index_topk": {("k", 0), ("k", 1), ("page_table", 1)},
    "merge_attention": {("outputs", 4)},
    "write_cache": {("cache", 0), ("cache", 1)},
}


@pytest.mark.parametrize("name", ALL_OPS)
def test_any_axis_of_the_wrong_size(ops, name):
    inputs = full_sample(name)
    for argument in tensor_arguments(inputs):
        first, *rest = tensors_in(inputs[argument])
        for axis in range(first.ndim):
            if (argument, axis) not in FREE_AXES.get(name, ()):
                longer = torch.cat([first, first.narrow(axis, 0, 1)], axis)
                # Of two arguments that disagree, the error may name either.
                with pytest.raises(ValueError, match=rf"^({'|'.join(inputs)})\b"):
                    getattr(ops, name)(**{**inputs, argument: (longer, *rest) if rest else longer})


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    cases(
        (PACKED, "cu_seqlens", [[1, 2, 5], [0, 2, 4], [0, 2, 6], [0, 6, 5], [0, -1, 5]]),
        (["attention"], "cu_seqlens_k", [[0, 17, 36], [0, 36, 35], [1, 17, 35]]),
        (KEYED, "seq_lens", [[17, -1], [17, 2**32 + 18], [41, 18]]),
        (KEYED, "seq_starts", [[-1, 0], [0, 2**32]]),
        (KEYED, "positions", [[[15, 17, 0, 0, 0]], [[0, 0, 0, 0, -1]], [[0, 0, 2**32, 0, 0]]]),
        (PAGED, "page_table", [[[1, 2, 3], [4, 5, page]] for page in (-1, 8, 2**32 + 1)]),
        (UPDATES, "slots", [[1, 3], [1, -2], [1, 1], [1, 2**32]]),
        (UPDATES, "save_slots", [[[-1, -1, -1, *last]] for last in ([-1, 3], [-1, -2], [0, 0], [-1, 2])]),
        (["write_cache"], "slots", [[0, 1, 2, 3, last] for last in (8, -2, 1, 2**32 + 4)]),
    ),
)
def test_a_bad_index(ops, name, argument, value):
    if ops.device != "cpu":
        pytest.skip("reading indices would stall a GPU")
    assert_refused(ops, name, full_sample(name), {argument: torch.tensor(value)}, argument)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    cases(
        (["kda", "kda_update", *ATTENTION_MAKERS], "scale", [np.nan, np.inf, "1", torch.ones(())]),
        (["mla", "sparse_mla"], "scale", [None]),
        (["mla", "sparse_mla"], "value_dim", [None, 0, 49, 8.0]),
        (ATTENTION_MAKERS, "window", [0, -1, 2.5, True]),
        (["sparse_mla", "index_topk"], "block_size", [0, None, 2**20 + 1]),
        (["index_topk"], "topk", [0, -1, 2.0]),
        (PAGED, "seq_lens", [None]),
        (["attention"], "cu_seqlens_k", [None]),
        (["kda_gate"], "lower_bound", [5, -np.inf, np.nan, "-5"]),
        (["gated_rms_norm"], "eps", [-1e-6, np.nan, None]),
        (["gated_rms_norm", "causal_conv1d", "causal_conv1d_update"], "activation", ["relu"]),
        (["merge_attention"], "outputs", [[], None, [1.0]]),
    ),
)
def test_a_bad_option(ops, name, argument, value):
    assert_refused(ops, name, full_sample(name), {argument: value}, argument, (ValueError, TypeError))


@pytest.mark.parametrize("name", KEYED)
def test_fewer_keys_than_causal_queries(ops, name):
    if ops.device != "cpu":
        pytest.skip("reading indices would stall a GPU")
    assert_refused(ops, name, sample(name, [2, 3]), {"seq_lens": ints([2, 2])}, "seq_lens")


@pytest.mark.parametrize("name", PACKED)
def test_packing_needs_a_batch_of_one(ops, name):
    assert_refused(ops, name, sample(name, (2, 3)), {"cu_seqlens": ints([0, 1, 3])}, "cu_seqlens")


@pytest.mark.parametrize(("name", "argument"), [("kda", "initial_state"), ("kda_update", "states")])
def test_a_transposed_or_narrow_state(ops, name, argument):
    inputs = sample(name)
    assert_refused(ops, name, inputs, {argument: inputs[argument].mT}, argument)
    assert_refused(ops, name, inputs, {argument: inputs[argument].bfloat16()}, argument, TypeError)


@pytest.mark.parametrize(
    ("name", "argument"), [("kda", "v"), ("attention", "v"), ("mla", "kv"), ("index_topk", "k")]
)
def test_main_inputs_of_different_dtypes(ops, name, argument):
    inputs = sample(name)
    assert_refused(ops, name, inputs, {argument: inputs[argument].half()}, argument, TypeError)


@pytest.mark.parametrize("axis", [2, 3])
@pytest.mark.parametrize(
    ("name", "argument"), [("kda", "v"), ("attention", "v"), ("mla", "q"), ("index_topk", "q")]
)
def test_no_heads_or_no_channels(ops, name, argument, axis):
    inputs = sample(name)
    assert_refused(ops, name, inputs, {argument: inputs[argument].narrow(axis, 0, 0)}, argument)


def test_value_heads_that_do_not_divide_into_groups(ops):
    inputs = kda_inputs((1, 2), heads=3)
    assert_refused(ops, "kda", inputs, {key: inputs[key][:, :, :2] for key in "qk"}, "v")


@pytest.mark.parametrize("name", WRITTEN)
def test_writing_to_an_expanded_view(ops, name):
    inputs, argument = sample(name), WRITTEN[name]
    assert_refused(ops, name, inputs, {argument: inputs[argument][:1].expand_as(inputs[argument])}, argument)


def test_pairs_that_do_not_fit(ops):
    inputs = sample("mla")
    q, kv = inputs["q"].split([32, 16], -1), inputs["kv"].split([32, 16], -1)
    assert_refused(ops, "mla", inputs, {"q": q, "kv": inputs["kv"].split([40, 8], -1)}, "q")
    assert_refused(ops, "mla", inputs, {"kv": (kv[0], kv[1][1:])}, "kv")
    assert_refused(ops, "mla", inputs, {"q": (q[0], q[1].sum())}, "q")
    assert_refused(ops, "mla", inputs, {"q": (*q, q[1])}, "q", TypeError)


@pytest.mark.parametrize(("name", "argument", "row_bytes"), [("mla", "kv", 68), ("write_cache", "cache", 36)])
def test_bytes_that_are_no_fp8_rows(ops, name, argument, row_bytes):
    inputs = sample(name)
    buffer = torch.zeros(*inputs[argument].shape[:2], 2 * row_bytes, dtype=torch.uint8)
    for rows in (buffer[..., : row_bytes + 4], buffer[..., ::2], buffer[..., 1 : row_bytes + 1]):
        assert_refused(ops, name, inputs, {argument: rows}, argument)
    assert not buffer.any()
    getattr(ops, name)(**{**inputs, argument: buffer[..., :row_bytes]})


@pytest.mark.parametrize("widths", [(0, 64), (24, 64), (512, 3), (512, -2)], ids=str)
def test_widths_that_fp8_rows_cannot_hold(widths):
    with pytest.raises(ValueError, match="latent_dim"):
        hybridattn.fp8_row_bytes(*widths)


def test_summaries_that_do_not_fit():
    summary = hybridattn.Summary(torch.ones(1, 2, 4, 4), torch.ones(1, 2, 4, 3))
    with pytest.raises(ValueError, match="state"):
        summary.apply(summary.write.mT)
    with pytest.raises(ValueError, match="later"):
        summary.then(hybridattn.Summary(torch.ones(1, 2, 5, 5), torch.ones(1, 2, 5, 3)))
    with pytest.raises(TypeError, match="later"):
        summary.then(summary.write)


def test_a_named_back_end_runs_or_raises(monkeypatch):
    x = torch.ones(4)
    with pytest.raises(ValueError, match="backend"):
        hybridattn.gated_rms_norm(x, x, backend="gpu")
    with pytest.raises(TypeError, match="float64"):
        hybridattn.gated_rms_norm(x.double(), x.double(), backend="cpu")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="triton"):
        hybridattn.gated_rms_norm(x, x, backend="triton")


@pytest.mark.parametrize("name", ["sparse_mla", "index_topk"])
def test_numpy_numbers_are_numbers(ops, name):
    inputs = {**sample(name), **({"window": 9, "scale": 0.25} if name == "sparse_mla" else {"block_size": 2})}
    as_numpy = {
        key: np.int64(x) if type(x) is int else np.float32(x)
        for key, x in inputs.items()
        if type(x) in (int, float)
    }
    assert_same_bits(outcome(ops, name, {**inputs, **as_numpy}), outcome(ops, name, inputs))
