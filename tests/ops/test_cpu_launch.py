"""The step from Python's records to a kernel's job: whatever does not fit is refused, and nothing crashes."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from op_cases import ALL_OPS, outcome, sample
from support import Ops, assert_same_bits, copy_of, tensors_in
from torch import Tensor

import hybridattn
from hybridattn.backends.cpu import launch
from hybridattn.backends.cpu.launch import Kernel
from hybridattn.backends.cpu.scratch import Scratch


class Options(NamedTuple):
    records: int
    value: float


class Call(NamedTuple):
    options: Options | None
    out: Tensor


@pytest.fixture(scope="module")
def declare(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield lambda *records, **keywords: Kernel("tiny_kernel:store_value", *records, **keywords)


def test_fields_are_filled_by_name_and_converted_by_their_type(declare):
    out, kernel = torch.ones(1), declare(Call)
    kernel(Call(Options(records=1, value=3), out))
    assert out.item() == 3
    kernel(Call(None, out))
    assert out.item() == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"out": Tensor, "value": float}, "needs records: int"),
        ({"out": Tensor, "value": int, "records": int}, "needs value: float"),
        ({"out": Tensor, "value": float, "records": int, "window": int}, "no field for window"),
    ],
)
def test_a_record_that_does_not_match_the_job_is_refused(declare, fields, message):
    unfit = NamedTuple("Unfit", list(fields.items()))
    with pytest.raises(TypeError, match=message):
        declare(unfit)(unfit(torch.ones(1), *[1] * (len(fields) - 1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda out: [Call((1, 2.0), out)],
        lambda out: [Call(Options(1.5, 2.0), out)],
        lambda out: [Call(Options(1, 2.0), out.numpy())],
        lambda out: [Call(Options(1, 2.0), out)] * 2,
    ],
)
def test_values_of_the_wrong_type_are_refused_before_the_kernel_runs(declare, make):
    out = torch.ones(1)
    with pytest.raises((TypeError, RuntimeError)):
        declare(Call)(*make(out))
    assert out.item() == 1


def test_a_kernel_cannot_overrun_its_room_for_records(declare):
    out, kernel = torch.ones(1), declare(Call)
    with pytest.raises(RuntimeError, match="more records"):
        kernel(Call(Options(100_000, 2.0), out))
    kernel(Call(Options(1, 5.0), out))
    assert out.item() == 5


@pytest.mark.parametrize("name", ALL_OPS)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_freed_or_shrunk_storage_raises(name, kept):
    inputs = copy_of(sample(name, (1, 3)))
    storage = next(x for x in tensors_in(inputs) if x.is_floating_point()).untyped_storage()
    storage.resize_(int(kept * storage.nbytes()))
    with pytest.raises(RuntimeError, match="storage"):
        getattr(hybridattn, name)(**inputs)


def test_a_call_can_be_repeated_after_its_scratch_could_not_grow(monkeypatch):
    inputs = sample("kda", (1, 300))
    expected = outcome(Ops("cpu"), "kda", inputs)
    monkeypatch.setattr(launch._memory, "scratch", Scratch(1))

    def refuse(*_):
        raise MemoryError

    with monkeypatch.context() as short_of_memory, pytest.raises(MemoryError):
        short_of_memory.setattr(np, "empty", refuse)
        outcome(Ops("cpu"), "kda", inputs)
    assert_same_bits(outcome(Ops("cpu"), "kda", inputs), expected)


def test_a_lazily_negated_view_counts_as_negated():
    x, gate = torch.randn(2, 1, 3, 2, 8)
    lazy = torch.complex(x, x).conj().imag
    assert lazy.is_neg()
    assert_same_bits(hybridattn.gated_rms_norm(lazy, gate), hybridattn.gated_rms_norm(-x, gate))
