"""Instructions on registers. Approximate functions are computed exactly."""

import numpy as np

from simulator.formats import BITS, TYPES, joined, parts_of, rounded, toward
from simulator.program import listed

_DIRECTIONS = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}
_TO_INTEGERS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ON_ANY = {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs}
_ON_FLOATS = _ON_ANY | {
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "div": np.divide,
    "max": np.fmax,
    "min": np.fmin,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "rcp": np.reciprocal,
    "copysign": lambda sign, x: np.copysign(x, sign),
}
_ON_INTEGERS = _ON_ANY | {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "max": np.maximum,
    "min": np.minimum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "popc": np.bitwise_count,
    "clz": lambda x: np.array([8 * x.itemsize - int(word).bit_length() for word in x]),
    "bfe": lambda x, first, count: x << (8 * x.itemsize - first - count) >> (8 * x.itemsize - count),
    "bfi": lambda x, y, first, count: y ^ ((y ^ x << first) & ((1 << count) - 1) << first),
}


def _is_float(kind):
    return kind.startswith(("f", "bf", "e4m3"))


def _numbers(group, arg, kind):
    """[threads, 1 or 2] float64."""
    return parts_of(group.read(arg, kind), kind.removesuffix("x2"))


def _write_numbers(group, op, numbers, kind):
    direction = next((_DIRECTIONS[flag] for flag in op.flags if flag in _DIRECTIONS), None)
    assert direction is None or kind == "f32"
    numbers = np.nan_to_num(numbers).clip(0, 1) if "sat" in op.flags else numbers
    parts = rounded(numbers, kind.removesuffix("x2")) if direction is None else toward(direction, numbers)
    group.write(op.args[0], joined(parts))


def _compute(group, op):
    if not _is_float(op.type):
        operands = (group.read(arg, op.type) for arg in op.args[1:])
        return group.write(op.args[0], _ON_INTEGERS[op.name](*operands))
    function = {"max": np.maximum, "min": np.minimum}[op.name] if "NaN" in op.flags else _ON_FLOATS[op.name]
    if op.type == "f32" and op.name != "fma" and _DIRECTIONS.keys().isdisjoint(op.flags):  # only quicker
        return group.write(op.args[0], function(*[group.read(arg, "f32") for arg in op.args[1:]]))
    _write_numbers(group, op, function(*(_numbers(group, arg, op.type) for arg in op.args[1:])), op.type)


def _multiply(group, op):
    if _is_float(op.type):
        return _compute(group, op)
    a, b = (group.read(arg, op.type) for arg in op.args[1:3])
    bits, kind = 8 * a.itemsize, op.type
    if "wide" in op.flags:
        kind = f"{kind[0]}{2 * bits}"
    if "hi" in op.flags:
        product = (a.astype(object) * b.astype(object) >> bits).astype(a.dtype)
    else:
        product = a.astype(TYPES[kind]) * b.astype(TYPES[kind])
    group.write(op.args[0], product + group.read(op.args[3], kind) if op.name == "mad" else product)


def _compare(group, op):
    test = op.flags[0]
    if not _is_float(op.type):
        return group.write(op.args[0], _COMPARISONS[test](*(group.read(x, op.type) for x in op.args[1:])))
    a, b = (_numbers(group, arg, op.type) for arg in op.args[1:])
    unordered = np.isnan(a) | np.isnan(b)
    ordered = test == "num" if test in ("nan", "num") else _COMPARISONS[test[:2]](a, b)
    results = np.where(unordered, test == "nan" or test.endswith("u"), ordered)
    for name, result in zip(op.args[0].split("|"), results.T, strict=True):
        group.write(name, result)


def _convert(group, op):
    target, source = (flag for flag in op.flags if flag in TYPES)
    if _is_float(source):
        numbers = np.hstack([_numbers(group, arg, source) for arg in reversed(op.args[1:])])
    else:
        numbers = group.read(op.args[1], source)[:, None]
    for flag in _TO_INTEGERS.keys() & op.flags:
        numbers = _TO_INTEGERS[flag](numbers)
    if _is_float(target) or target == "tf32":
        return _write_numbers(group, op, numbers.astype(np.float64), target)
    if _is_float(source):
        numbers = np.nan_to_num(numbers).clip(np.iinfo(TYPES[target]).min, np.iinfo(TYPES[target]).max)
    group.write(op.args[0], numbers[:, 0].astype(TYPES[target]))


def _move(group, op):
    targets, sources = map(listed, op.args)
    if len(targets) == len(sources):
        return group.write(targets[0], group.read(sources[0], op.type))
    size = TYPES[op.type].itemsize
    whole = np.stack([group.read(name, f"b{8 * size // len(sources)}") for name in sources], 1)
    for name, part in zip(targets, whole.view(BITS[size // len(targets)]).T):
        group.write(name, part.copy())


def _select(group, op):
    a, b = (group.read(arg, op.type) for arg in op.args[1:3])
    group.write(op.args[0], np.where(group.read(op.args[3], "pred"), a, b))


def _permute_bytes(group, op):
    assert op.flags == ["b32"]
    low, high, selector = (group.read(arg, "u32") for arg in op.args[1:])
    picks = selector[:, None] >> np.arange(0, 16, 4)
    chosen = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), picks & 7, 1)
    group.write(op.args[0], joined(np.where(picks & 8, (chosen >> 7) * 255, chosen)))


def _funnel_shift(group, op):
    low, high, count = (group.read(arg, "u32") for arg in op.args[1:])
    both, count = joined(np.stack([low, high], 1)), count & 31 if "wrap" in op.flags else count.clip(0, 32)
    group.write(op.args[0], both << count >> 32 if "l" in op.flags else both >> count)


def _shuffle(group, op):
    value, distance = group.read(op.args[1], "u32"), group.read(op.args[2], "s32") & 31
    lanes = {"bfly": group.lanes ^ distance, "idx": distance, "up": group.lanes - distance}[op.flags[1]]
    group.write(op.args[0], value[group.first_lanes + np.where(lanes < 0, group.lanes, lanes)])


def _reduce(group, op):
    values = group.read(op.args[1], op.type).reshape(-1, 32)
    group.write(op.args[0], _ON_INTEGERS[op.flags[1]].reduce(values, 1, values.dtype).repeat(32))


def _vote(group, op):
    assert "ballot" in op.flags
    group.write(op.args[0], (group.read(op.args[1], "pred") << group.lanes).reshape(-1, 32).sum(1).repeat(32))


HANDLERS = dict.fromkeys(_ON_FLOATS | _ON_INTEGERS, _compute) | {
    "mul": _multiply,
    "mad": _multiply,
    "setp": _compare,
    "cvt": _convert,
    "mov": _move,
    "cvta": _move,
    "selp": _select,
    "prmt": _permute_bytes,
    "shf": _funnel_shift,
    "shfl": _shuffle,
    "redux": _reduce,
    "vote": _vote,
    "elect": lambda group, op: group.write(op.args[0].split("|")[1], group.lanes == 0),
    "setmaxnreg": lambda *_: None,
}
