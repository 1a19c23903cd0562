"""The gated mean of streams on the CPU. A work item is a run of tokens."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, record, step
from hybridattn.backends.cpu.maths import quick_sigmoid
from hybridattn.backends.cpu.passes import bytes_of, is_streamed, write_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim_runs, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    FLOAT32,
    Tensor,
    for_each_dtype,
    is_dense,
    item_bytes,
    load_as,
    nth_row,
    read_row,
)
from hybridattn.backends.cpu.vectors import address_of, fill, fma, load, prefetch, store

_ITEM_TOKENS = 8


@record
class Job(Record):
    streams: Tensor
    gates: Tensor
    out: Tensor


@for_each_dtype
def _add_gated(dtype: int, total: Floats, stream: int, gates: int, width: int, share: float) -> None:
    for at in range(0, width, LANES):
        prefetch(stream + at * item_bytes(dtype) + FETCH_DISTANCE)
        prefetch(gates + at * item_bytes(dtype) + FETCH_DISTANCE)
        weight = quick_sigmoid(load_as(dtype, gates, at)) * share
        store(total + at, fma(load_as(dtype, stream, at), weight, load(total + at)))


@step
def _add_stream(job: Job, rows: Matrix, index: int) -> None:
    width, share, dtype = job.streams.width, 1.0 / job.streams.size2, job.streams.dtype
    stream, gates = nth_row(job.streams, index), nth_row(job.gates, index)
    if is_dense(job.streams, dtype) and is_dense(job.gates, dtype) and width % LANES == 0:
        _add_gated(dtype, rows[0], stream.address, gates.address, width, share)
    else:
        read_row(rows[1], stream, width)
        read_row(rows[2], gates, width)
        _add_gated(FLOAT32, rows[0], address_of(rows[1]), address_of(rows[2]), width, share)


@kernel
def mean(job: Job, worker: Worker) -> None:
    count, width = job.streams.size2, job.streams.width
    rows, streamed = new_matrix(worker, 3, width), is_streamed(job.out, bytes_of(job.out))
    if not has_memory(worker):
        return
    for token in claim_runs(worker, job.out.size0 * job.out.size1, _ITEM_TOKENS):
        fill(rows[0], 0.0, width)
        for index in range(token * count, (token + 1) * count):
            _add_stream(job, rows, index)
        write_result(nth_row(job.out, token), rows[0], width, FETCH_DISTANCE, streamed)
