"""Matrix products, and the loads and stores of their fragments. Sums round toward zero, as on the cards."""

from functools import lru_cache

import numpy as np

from simulator.formats import TYPES, joined, parts_of, toward
from simulator.memory import swizzled


def _move_matrices(group, op):
    """Each 8 by 8 matrix takes its rows' addresses from 8 lanes, and gives every lane two numbers."""
    stores = op.name == "stmatrix"
    names, address = reversed(op.args) if stores else op.args
    addresses, used = group.address(address), group.lanes < 8 * len(names)
    items, _ = group.shared.access(addresses[used], 2, 8, group.warps[used], stores)
    rows, columns = group.lanes[:, None] // 4, 2 * (group.lanes[:, None] % 4) + np.arange(2)
    if "trans" in op.flags:
        rows, columns = columns, rows
    for matrix, name in enumerate(names):
        index = addresses[group.first_lanes[:, None] + 8 * matrix + rows] // 2 + columns
        if stores:
            items[index] = group.read(name, "b32")[:, None].copy().view(np.uint16)
        else:
            group.write(name, joined(items[index]))


def _fragments(group, names, kind):
    """[register, warp, lane // 4, lane % 4, number]."""
    words = np.stack([group.read(name, "b32") for name in names])
    return parts_of(words.reshape(len(names), -1, 8, 4), kind)


def _left(group, names, kind):
    """[warp, 16, depth]."""
    parts = _fragments(group, names, kind)
    return parts.reshape(2, 2, *parts.shape[1:]).transpose(2, 1, 3, 0, 4, 5).reshape(group.size // 32, 16, -1)


def _accumulate(group, names, products, addends):
    sums = (
        products.reshape(group.size // 32, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(names), -1)
    )
    if addends:
        sums = sums + np.stack([group.read(name, "f32") for name in addends])
    for name, value in zip(names, toward(0.0, sums)):
        group.write(name, value)


def _warp_product(group, op):
    (results, left, right, addends), kind = op.args, op.flags[-2]
    right = _fragments(group, right, kind).transpose(1, 0, 3, 4, 2).reshape(group.size // 32, -1, 8)
    _accumulate(group, results, _left(group, left, kind) @ right, addends)


@lru_cache(maxsize=1024)
def _described(descriptor, count, size, transposed):
    """The addresses of the [count, depth] tile in shared memory that a 64-bit descriptor stands for."""
    width = (16, 128, 64, 32)[descriptor >> 62]
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    row, depth = np.indices((count, 32 // size))
    if transposed:
        leading, stride = (stride, leading) if width == 16 else (leading, stride)
        row, depth = depth, row
    offsets = row // 8 * stride + row % 8 * width + depth * size // width * leading + depth * size % width
    return swizzled(start + offsets, width)


def _read_tile(group, descriptor, count, kind, transposed):
    shared, size = group.shared, TYPES[kind].itemsize
    addresses = _described(descriptor, count, size, transposed)
    if shared.checks_races:
        cells = shared.cells(addresses, size)
        unready = shared.writers[cells] | shared.in_flight[cells] | shared.unfenced[cells]
        assert not unready.any(), "this may not have been written yet"
        shared.multiplying[cells] += 1
        group.products[-1].append(cells)
    return parts_of(shared.items[size][addresses // size], kind)[..., 0]


def _warp_group_product(group, op):
    results, left, right, adds, *options = op.args
    assert options[:2] == ["1", "1"]
    kind, flips = op.type, [option == "1" for option in ["0", "0", *options[2:]]]

    def tiles(arg, count, transposed):
        descriptors = group.read(arg, "u64")[::128].tolist()
        return np.stack([_read_tile(group, each, count, kind, transposed) for each in descriptors])

    left = _left(group, left, kind) if isinstance(left, list) else tiles(left, 64, flips[-2])
    products = left.reshape(group.size // 128, 64, -1) @ tiles(right, 2 * len(results), flips[-1]).mT
    _accumulate(group, results, products, results if group.read(adds, "pred")[0] else None)


def _warp_group(group, op):
    if op.flags[0] == "mma_async":
        _warp_group_product(group, op)
    elif op.flags[0] == "commit_group":
        group.products.append([])
    elif op.flags[0] == "wait_group":
        while len(group.products) - 1 > int(op.args[0]):
            for cells in group.products.pop(0):
                group.shared.multiplying[cells] -= 1
                group.shared.readers[cells] = -1  # by every warp


HANDLERS = {
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "mma": _warp_product,
    "wgmma": _warp_group,
}
