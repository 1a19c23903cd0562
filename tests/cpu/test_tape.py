"""A tape gives the bits of the code that it recorded, and refuses what it could not do again."""

import pytest
import torch
from support import assert_same_bits

import hybridattn
from hybridattn.ops.common.elementwise import append_rows
from hybridattn.ops.common.tape import NotReplayableError, Tape, record, run_tapes
from hybridattn.ops.rms_norm.api import Norm, rms_norm


def tape_of(function, *given, growing=None):
    out, events = record(lambda: function(*given))
    return Tape(events, (*given, out), growing or {}), out


def replay(tape, like, *given):
    given = (*given, torch.full_like(like, torch.nan))
    assert tape.bind(given)
    run_tapes([(tape, given)])
    return given[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [1, 37, 64])
def test_arithmetic_has_pytorchs_bits(dtype, width):
    def function(x, y):
        strided = y[:, 1:, ::2]
        return ((x + strided) * strided.contiguous()).float().sigmoid().to(dtype) * 3 + (x * x).float().to(
            dtype
        )

    def inputs():
        scales = torch.logspace(-4, 1, 3)[:, None]
        return (torch.randn(2, 3, width) * scales).to(dtype), torch.randn(2, 4, 2 * width).to(dtype)

    tape, out = tape_of(function, *inputs())
    given = inputs()
    assert_same_bits(replay(tape, out, *given), function(*given))


def test_rows_may_grow_and_move():
    def function(rows, new, q):
        append_rows(rows, new)
        return hybridattn.attention(q, rows.transpose(1, 2), rows.transpose(1, 2))

    def inputs(length, room):
        return torch.randn(2, 3, room, 16)[:, :, :length], torch.randn(2, 3, 1, 16), torch.randn(2, 1, 6, 16)

    tape, out = tape_of(function, *inputs(3, 8), growing={0: 2})
    rows, new, q = inputs(70, 100)
    keys = torch.cat([rows[:, :, :-1], new], 2).transpose(1, 2)
    assert_same_bits(replay(tape, out, rows, new, q), hybridattn.attention(q, keys, keys))


@pytest.mark.parametrize(
    "other",
    [torch.ones(4, 5), torch.ones(4, 4).T, torch.ones(4, 4).half(), torch.ones(4, 4, 1)],
    ids=["shape", "strides", "dtype", "axes"],
)
def test_a_tensor_of_another_layout_is_not_bound(other):
    tape, out = tape_of(lambda x: x + x, torch.ones(4, 4))
    assert not tape.bind((other, out))


_ELSEWHERE = torch.ones(4, 4)
REFUSED = {
    "comes from elsewhere": lambda x, rows: x + _ELSEWHERE,
    "runs _local_scalar_dense": lambda x, rows: x * x[0, 0].item(),
    "runs randn": lambda x, rows: x + torch.randn(4, 4),
    "results would grow": lambda x, rows: rms_norm(rows, Norm(x[0], 0.0, 1e-6)),
    "with one that grows": lambda x, rows: rows.sigmoid(),
    "is not used": lambda x, rows: x + x,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_replay_would_get_wrong_is_refused(reason):
    with pytest.raises(NotReplayableError, match=reason):
        tape_of(REFUSED[reason], torch.ones(4, 4), torch.ones(3, 4), growing={1: 0})


def test_a_result_that_is_a_view_of_an_intermediate_is_refused():
    with pytest.raises(NotReplayableError, match="view of an intermediate"):
        tape_of(lambda x: (x + x).view(2, 8), torch.ones(4, 4))
