"""The steps of the decay gate on the CPU, for its own kernels and for the delta rule's."""

from hybridattn.backends.cpu.language import Floats, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, small_of, softplus
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    float_at,
    for_each_dtype,
    item_bytes,
    load_as,
    read_row,
    row_of,
)
from hybridattn.backends.cpu.vectors import at_most, fill, load, prefetch, splat, store, whole_pairs
from hybridattn.ops.gate.call import LARGEST_A_LOG


@record
class Gate(Record):
    raw: Tensor
    a_log: Tensor
    dt_bias: Tensor
    bounded: bool
    lower_bound: float


@record
class GateRows(Record):
    """Scratch rows, with a number for each of the gates that are computed together."""

    count: int
    rates: Floats  # exp(a_log)
    biases: Floats
    arguments: Floats  # of the softplus or the sigmoid
    smalls: Floats  # `small_of` the arguments


@step
def new_gate_rows(worker: Worker, count: int) -> GateRows:
    rows, room = GateRows(new_record(worker)), new_matrix(worker, 4, whole_pairs(count))
    rows.count, rows.rates, rows.biases, rows.arguments, rows.smalls = (
        count,
        room[0],
        room[1],
        room[2],
        room[3],
    )
    return rows


@inline
def rate_of(a_log: Vec) -> Vec:
    return exp(at_most(a_log, splat(LARGEST_A_LOG)))


@step
def read_head_parameters(gate: Gate, rows: GateRows, head: int) -> None:
    """Fills in one head's rates and biases. With one gate a head, they are repeated along the row."""
    rate = rate_of(splat(float_at(gate.a_log, head)))
    for c in range(0, rows.count, LANES):
        store(rows.rates + c, rate)
    if gate.dt_bias.axes == 2:
        read_row(rows.biases, row_of(gate.dt_bias, head), rows.count)
    else:
        fill(rows.biases, float_at(gate.dt_bias, head) if gate.dt_bias.present else 0.0, rows.count)


@for_each_dtype
def _read_arguments_as(dtype: int, gate: Gate, rows: GateRows, raw: int, ahead: int) -> None:
    for c in range(0, rows.count, LANES):
        prefetch(raw + c * item_bytes(dtype) + ahead)
        z = load_as(dtype, raw, c) + load(rows.biases + c)
        z = z * load(rows.rates + c) if gate.bounded else z
        store(rows.arguments + c, z)
        store(rows.smalls + c, small_of(z))


@inline
def read_arguments(gate: Gate, rows: GateRows, raw: Row, ahead: int) -> None:
    """Fills in the arguments and smalls from a dense row of whole vectors, and fetches `ahead` bytes on."""
    _read_arguments_as(raw.dtype, gate, rows, raw.address, ahead)


@inline
def log_decay_at(gate: Gate, rows: GateRows, c: int) -> Vec:
    z, small = load(rows.arguments + c), load(rows.smalls + c)
    if gate.bounded:
        return gate.lower_bound * sigmoid(z, small)
    return (0.0 - load(rows.rates + c)) * softplus(z, small)
