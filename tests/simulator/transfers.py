"""Loads, stores, copies and barriers. Copies land at once, but may not be read before they are awaited."""

import re

import numpy as np

from simulator.formats import BITS, TYPES
from simulator.memory import swizzled
from simulator.program import listed


def _access(group, op, arg, count, writes):
    """A flat array of the instruction's type, and an index [active threads, count] into it."""
    shared = any(flag.startswith("shared") for flag in op.flags)
    addresses, warps = group.address(arg, shared)[group.active], group.warps[group.active]
    memory = group.shared if shared else group.memory
    items, first = memory.access(addresses, TYPES[op.type].itemsize, count, warps, writes)
    return items.view(TYPES[op.type]), first[:, None] + np.arange(count)


def _values(group, op, arg):
    return np.stack([group.read(name, op.type) for name in listed(arg)], 1)[group.active]


def _receive(group, arg, values):
    for name, column in zip(listed(arg), values.T):
        whole = np.zeros(group.size, values.dtype)
        whole[group.active] = column
        group.write(name, whole)


def _load(group, op):
    if op.flags[0] == "param":
        size, value = TYPES[op.type].itemsize, group.parameters[group.address(op.args[1])[0]]
        return group.write(
            op.args[0], np.full(group.size, value % 256**size, BITS[size]).view(TYPES[op.type])
        )
    items, index = _access(group, op, op.args[1], len(listed(op.args[0])), False)
    _receive(group, op.args[0], items[index])


def _store(group, op):
    items, index = _access(group, op, op.args[0], len(listed(op.args[1])), True)
    items[index] = _values(group, op, op.args[1])


def _skip_store(group, op):
    """In a sampled block, notes which shared memory a store would have filled."""
    address, values, name, place = op.args
    addresses, count = group.address(address), len(listed(values))
    if name == "stmatrix":
        group.shared.skip_store(addresses[group.lanes < 8 * count], 16, place)
    else:
        group.shared.skip_store(addresses[group.active], count * TYPES[op.type].itemsize, place)


def _update_atomically(group, op):
    """Threads that share an address all get its old value, which no kernel here reads."""
    (combine,) = ({"add": np.add, "max": np.maximum}[flag] for flag in op.flags if flag in ("add", "max"))
    *result, address, operand = op.args
    items, index = _access(group, op, address, len(listed(operand)), True)
    for arg in result:
        _receive(group, arg, items[index])
    places, order = np.unique(index, return_inverse=True)
    values = items[places]
    combine.at(values, order, _values(group, op, operand))
    items[places] = values


def _copy_in_bulk(group, op):
    parameter, *corner = re.findall(r"[%\w]+", op.args[1])
    for thread in np.arange(group.size)[group.active]:
        descriptor, layout = group.parameters[group.read(parameter, "u64")[thread]]
        (height, width), size = layout["block_size"], layout["elem_size"]
        column, row = (int(group.read(name, "s32")[thread]) for name in corner)
        rows, columns = np.indices((height, width))
        inside = (rows + row >= 0) & (rows + row < descriptor.shape[0])
        offsets = (rows + row) * descriptor.strides[0] + columns + column
        source, index = group.memory.access(descriptor.base.data_ptr() + size * offsets * inside, size, 1)
        targets = swizzled(
            group.address(op.args[0])[thread] + size * (rows * width + columns), 16 << layout["swizzle"]
        )
        cells = group.shared.cells(targets, size)
        assert not (group.shared.readers[cells] | group.shared.multiplying[cells]).any(), (
            "this is still in use"
        )
        group.shared.items[size][targets // size], group.shared.unfenced[cells] = (
            source[index] * inside,
            False,
        )


def _await_copies(group, outstanding):
    while len(group.copies) - 1 > outstanding:
        for cells, warps in group.copies.pop(0):
            group.shared.in_flight[cells] = False
            if group.shared.checks_races:
                np.bitwise_or.at(group.shared.writers, cells, 1 << warps[:, None])


def _copy(group, op):
    kind = op.flags[1]
    if kind == "bulk":
        _copy_in_bulk(group, op)
    elif kind == "commit_group":
        group.copies.append([])
    elif kind == "wait_group":
        _await_copies(group, int(op.args[0]))
    elif kind == "mbarrier":
        for address in group.address(op.args[0])[group.active] if "noinc" in op.flags else ():
            group.barriers.arrive(address, 1)
    else:
        words, warps = int(op.args[2], 0) // 4, group.warps[group.active]
        targets, live = (
            group.address(op.args[0])[group.active],
            group.read(op.args[-1], "u32")[group.active] > 0,
        )
        source, origin = group.memory.access(group.address(op.args[1], False)[group.active][live], 4, words)
        items, first = group.shared.access(targets, 4, words, warps, True)
        items[first[:, None] + np.arange(words)] = 0
        items[first[live, None] + np.arange(words)] = source[origin[:, None] + np.arange(words)]
        cells = group.shared.cells(targets, 4 * words)
        group.shared.in_flight[cells], group.shared.unfenced[cells] = group.shared.checks_races, False
        group.copies[-1].append((cells, warps))


def _barrier(group, op):
    if "warp" in op.flags:
        return None
    assert np.ones(group.size)[group.active].size == group.size, "not all threads reach this barrier"
    barriers, key = group.barriers, f"barrier {group.read(op.args[0], 'u32')[0]}"
    barriers.expected[key], phase = int(op.args[1]) if op.args[1:] else barriers.threads, barriers.phases[key]
    barriers.arrive(key, group.size)
    group.shared.pass_barrier()
    return lambda: barriers.phases[key] > phase


def _barrier_in_memory(group, op):
    barriers, action = group.barriers, op.flags[0]
    addresses = group.address(op.args[0 if action in ("init", "inval") else 1])[group.active]
    if action == "init":
        barriers.expected[addresses[0]], barriers.phases[addresses[0]] = int(op.args[1]), 0
    elif action == "arrive":
        for address in addresses:
            barriers.arrive(address, int(op.args[2]) if op.args[2:] and "expect_tx" not in op.flags else 1)
    elif action == "try_wait":
        parity = group.read(op.args[2], "u32")[group.active][0] & 1
        group.write(op.args[0], np.ones(group.size, bool))
        return lambda: barriers.phases[addresses[0]] & 1 != parity


def _fence(group, op):
    if "proxy" in op.flags:
        group.shared.unfenced[:] = False


HANDLERS = {
    "ld": _load,
    "st": _store,
    "skipped_store": _skip_store,
    "atom": _update_atomically,
    "red": _update_atomically,
    "cp": _copy,
    "bar": _barrier,
    "barrier": _barrier,
    "mbarrier": _barrier_in_memory,
    "fence": _fence,
    "prefetch": lambda *_: None,
}
