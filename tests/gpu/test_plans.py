"""A plan launches exactly what its launcher would, for any length, and for no call of another kind."""

from unittest.mock import patch

import attention_cases
import delta_rule_cases
import pytest
import torch
from ahead_of_time import in_compiling_process, meta
from support import assert_same_bits, copy_of, mla_inputs, norm_inputs, pool_inputs

import hybridattn
from hybridattn.backends.triton import plans
from hybridattn.backends.triton.launch import launch
from hybridattn.backends.triton.tracing import Trace, Traced, leaves_of
from hybridattn.ops.attention.triton import attend
from hybridattn.ops.norm.triton import gated_rms_norm

FEW_HEADS = "Kimi Linear, an eighth of its heads"


def decode(sequences, keys, offset=0, index_type=torch.int32):
    cache = meta(sequences, keys, 32 + offset)[..., offset:]
    seq_lens = meta(sequences, dtype=index_type)
    hybridattn.mla(meta(sequences, 1, 2, 32), cache, scale=1 / keys, value_dim=16, seq_lens=seq_lens)


def decode_variously():
    for sizes in [
        (1, 5),
        (3, 16),
        (2, 5000),
        (1, 2**21),
        (900, 2**21),
        (3, 77),
        (3, 77, 1),
        (3, 77, 0, torch.int64),
    ]:
        decode(*sizes)


def serve_the_delta_rule():
    for tokens, sequences in [(1, 1), (7, 3), (9, 2), (64, 16), (5000, 1), (6001, 3)]:
        delta_rule_cases.serve(FEW_HEADS, tokens, sequences, speculate=True)


def index_and_write():
    for tokens, pages in [(1, 1), (3, 5), (17, 600), (4096, 2**14)]:
        attention_cases.index(64, tokens, pages=pages)
        hybridattn.write_cache(
            meta(pages, 64, 656, dtype=torch.uint8), meta(tokens, 576), meta(tokens, dtype=torch.int32)
        )


def describe(leaf):
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.data_ptr(), tuple(leaf.shape), leaf.stride()
    return (describe(leaf.base), leaf.shape, leaf.block_shape) if hasattr(leaf, "block_shape") else repr(leaf)


def launches_with_and_without_plans(case):
    from triton import JITFunction
    from triton.compiler import CompiledKernel

    def launches():
        found = []

        def run(binary, programs, *rest):
            arguments = rest[-len(binary.src.signature) :]
            found.append((binary.hash, programs, [describe(leaf) for leaf in leaves_of(arguments)]))

        with patch.object(CompiledKernel, "run", run):
            case()
        return found

    case()
    with patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as bound:
        planned = launches()
    with patch.object(plans.planned, "__call__", lambda self, *records: self._launcher(*records)):
        return planned, launches(), bound.call_count


@pytest.mark.parametrize(
    ("case", "has_many_waves"),
    [(decode_variously, False), (serve_the_delta_rule, False), (index_and_write, True)],
)
def test_plans_pick_the_same_kernels_and_arguments_without_tritons_binding(case, has_many_waves):
    planned, unplanned, bindings = in_compiling_process(90, launches_with_and_without_plans, case)
    assert len(planned) >= 8
    assert planned == unplanned
    assert (bindings > 0) == has_many_waves


def count_plans_as_lengths_grow():
    for step in range(40):
        sequences = 1 + step % 7
        decode(sequences, 2000 + step)
        attention_cases.index(64, tokens=sequences, sequences=sequences, pages=100 + step)
        attention_cases.write_and_merge(16, tokens=1 + step, sequences=2 + step)
        delta_rule_cases.serve(FEW_HEADS, 100 + step, sequences, speculate=True)
        delta_rule_cases.small_ops("Kimi Linear", 1 + step, sequences)
    return {
        launcher._launcher.__name__: len(launcher.plans) for launcher in plans._launchers if launcher.plans
    }


def test_a_new_length_batch_or_scale_makes_no_new_plan():
    counts = in_compiling_process(90, count_plans_as_lengths_grow)
    assert len(counts) == 9
    assert counts == dict.fromkeys(counts, 1) | {"write_cache": 2}  # with and without FP8


def test_a_plan_gives_the_same_bits_on_other_lengths(ops):
    plans.forget_plans()
    ops.check("mla", mla_inputs([1, 2], [9, 30], page_size=4))
    inputs = mla_inputs([2, 1], [50, 3], page_size=4)
    planned = ops.check("mla", inputs)
    assert len(attend.plans) == 1
    plans.forget_plans()
    assert_same_bits(ops.mla(**inputs), planned)


def test_a_plan_updates_a_transposed_pool_in_place(ops):
    for _ in range(2):
        inputs = pool_inputs("kda_update", [1, 2], [3, 0])
        expected = copy_of(inputs)
        inputs["states"] = inputs["states"].mT.contiguous().mT
        assert_same_bits(ops.kda_update(**inputs), ops.kda_update(**expected))
        assert_same_bits(inputs["states"], expected["states"])


def test_the_store_of_plans_is_bounded(ops, retune):
    retune(plans, "MOST_PLANS", 3)
    for width in range(1, 7):
        ops.check("gated_rms_norm", norm_inputs((1, 2, 1, width)))
    assert len(gated_rms_norm.plans) == 3


def test_a_launcher_cannot_read_elements_or_cache_a_length_while_it_is_planned():
    tensor = Traced(Trace(), "x", torch.ones(3))
    with pytest.raises(TypeError, match=r"cannot call Tensor\.sum"):
        tensor.sum()
    with pytest.raises(TypeError, match="unhashable"):
        hash(tensor.shape[0])


@pytest.mark.parametrize("first", [0, 4])
def test_a_freed_storage_is_refused(ops, first):
    inputs = norm_inputs((1, 2, 1, 8))
    ops.check("gated_rms_norm", inputs)
    inputs["weight"] = torch.ones(first + 8)[first:]
    inputs["weight"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        ops.gated_rms_norm(**inputs)


def test_more_programs_than_a_grid_holds_are_refused():
    with pytest.raises(ValueError, match="launches at most"):
        launch(None, 2**31, torch.device("cpu"))
