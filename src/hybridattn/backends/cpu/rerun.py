"""The native half of `saved.py`: points saved jobs at new tensors, and runs them."""

from hybridattn.backends.cpu.bridge import SIZES, STRIDES, TENSOR_BYTES, describe_member, start_team
from hybridattn.backends.cpu.language import Ints, step
from hybridattn.backends.cpu.launch import DONE, OTHER_LAYOUT, WANTS_MEMORY
from hybridattn.backends.cpu.saved import BINDING_HEAD, JOB_WORDS, JOBS_HEAD, LAYOUT_WORDS, NO_AXIS, USE_WORDS
from hybridattn.backends.cpu.team import JOB_OFFSET
from hybridattn.backends.cpu.tensors import Tensor
from hybridattn.backends.cpu.vectors import ints_at

assert TENSOR_BYTES <= 8 * LAYOUT_WORDS


@step
def _fits(found: int, known: int, growing: int) -> bool:
    """Whether the Tensors at two addresses have the same layout. If an axis grows, strides may differ."""
    new, old = ints_at(found), ints_at(known)
    same = Tensor(found).dtype == Tensor(known).dtype and Tensor(found).axes == Tensor(known).axes
    for axis in range(4):
        if axis != growing and new[SIZES + axis] != old[SIZES + axis]:
            same = False
        if growing == NO_AXIS and new[SIZES + axis] > 1 and new[STRIDES + axis] != old[STRIDES + axis]:
            same = False
    return same


@step
def _point(use: Ints, found: int) -> None:
    address = ints_at(use[0] + JOB_OFFSET)[use[1]]
    view, words, source = Tensor(address), ints_at(address), ints_at(found)
    view.address = Tensor(found).address + use[2]
    for axis in range(4):
        behind = use[3 + axis]
        if behind != NO_AXIS:
            words[SIZES + axis], words[STRIDES + axis] = source[SIZES + behind], source[STRIDES + behind]
    view.width, view.step = words[SIZES + view.axes - 1], words[STRIDES + view.axes - 1]


@step
def bind(given: int, plan: int, threads: int, address: int) -> int:
    at = plan + 8
    for _ in range(ints_at(plan)[0]):
        index, growing, count = ints_at(at)[0], ints_at(at)[1], ints_at(at)[2]
        known, found = at + 8 * BINDING_HEAD, describe_member(given, index, address)
        if found == 0:
            return OTHER_LAYOUT
        if not Tensor(known).present:
            for word in range(TENSOR_BYTES // 8):
                ints_at(known)[word] = ints_at(found)[word]
        if not _fits(found, known, growing):
            return OTHER_LAYOUT
        uses = known + 8 * LAYOUT_WORDS
        if growing != NO_AXIS or Tensor(found).address != Tensor(known).address:
            Tensor(known).address = Tensor(found).address
            for use in range(count):
                _point(ints_at(uses) + use * USE_WORDS, found)
        at = uses + 8 * count * USE_WORDS
    return DONE


@step
def run(nothing: int, plan: int, threads: int, address: int) -> int:
    """Runs the saved jobs in order. After `WANTS_MEMORY`, the next call resumes at the job that asked."""
    head = ints_at(plan)
    first, head[0] = head[0], 0
    for index in range(first, head[1]):
        job = head + JOBS_HEAD + index * JOB_WORDS
        entry, fields = ints_at(job[0])[0], ints_at(job[0])[1]
        for field in range(fields):
            ints_at(address + JOB_OFFSET)[field] = ints_at(job[1] + JOB_OFFSET)[field]
        status = start_team(entry, address, threads if job[2] else 1)
        if status == WANTS_MEMORY:
            head[0] = index
        if status != DONE:
            return status
    return DONE
