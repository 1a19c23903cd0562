"""An `Activation` and its gradient on rows of float32, for every CPU kernel that applies one."""

from math import inf

from hybridattn.backends.cpu.language import Floats, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import quick_sigmoid, quick_silu_slope
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.vectors import at_least, at_most, fma, if_less, load, magnitude, splat, store


@record
class Activated(Record):
    """The part of a job that an `Activation` fills."""

    sharpness: float
    cubic: float
    gate_limit: float
    curve_limit: float
    up_limit: float
    up_shift: float


@inline
def _is_silu(job: Activated) -> bool:
    """Most models use plain SiLU, which is faster without the other terms."""
    is_unlimited = (job.gate_limit == inf) & (job.curve_limit == inf) & (job.up_limit == inf)
    return is_unlimited & (job.sharpness == 1) & (job.cubic == 0) & (job.up_shift == 0)


@inline
def _opening(job: Activated, gate: Vec) -> Vec:
    return quick_sigmoid(gate * fma(gate * job.cubic, gate, splat(job.sharpness)))


@inline
def _factor(job: Activated, up: Vec) -> Vec:
    return at_most(at_least(up, splat(-job.up_limit)), splat(job.up_limit)) + job.up_shift


@inline
def activated(job: Activated, gate: Vec, up: Vec) -> Vec:
    if _is_silu(job):
        return gate * quick_sigmoid(gate) * up
    gate = at_most(gate, splat(job.gate_limit))
    return at_most(gate * _opening(job, gate), splat(job.curve_limit)) * _factor(job, up)


@inline
def gradients(job: Activated, raw_gate: Vec, up: Vec, grad: Vec) -> tuple[Vec, Vec]:
    """Those of the gate and of up. As in `torch.clamp`, a number that is at its limit still gets one."""
    if _is_silu(job):
        return grad * up * quick_silu_slope(raw_gate), grad * (raw_gate * quick_sigmoid(raw_gate))
    gate, zero = at_most(raw_gate, splat(job.gate_limit)), splat(0.0)
    opening = _opening(job, gate)
    curve, spread = gate * opening, gate * opening * (1.0 - opening)
    slope = fma(spread * gate, gate * (3 * job.cubic), fma(spread, splat(job.sharpness), opening))
    slope = if_less(gate, raw_gate, zero, if_less(splat(job.curve_limit), curve, zero, slope))
    grad_up = grad * at_most(curve, splat(job.curve_limit))
    return grad * _factor(job, up) * slope, if_less(splat(job.up_limit), magnitude(up), zero, grad_up)


@step
def activate_row(job: Activated, gates: Floats, ups: Floats, count: int) -> None:
    """Leaves the result in `ups`."""
    for at in range(0, count, LANES):
        store(ups + at, activated(job, load(gates + at), load(ups + at)))
