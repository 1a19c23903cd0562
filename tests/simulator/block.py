"""Runs one block. Its threads go in lockstep, as arrays; specialised warps go in groups that take turns."""

import re
from collections import Counter
from functools import cache

import numpy as np

from simulator import arithmetic, tensor_cores, transfers
from simulator.counts import Block
from simulator.formats import BITS, TYPES
from simulator.memory import SHARED_START, SharedMemory

_HANDLERS = arithmetic.HANDLERS | tensor_cores.HANDLERS | transfers.HANDLERS
_REGISTER_BYTES = {"%rs": 2, "%r": 4, "%rd": 8}


def run_block(program, metadata, parameters, memory, index, blocks):
    """Returns the block's counts."""
    memory.read, memory.written = Counter(), Counter()
    threads = np.arange(32 * metadata.num_warps)
    shared = SharedMemory(metadata.shared, program.checks_races)
    barriers = Barriers(len(threads))
    groups = [
        Group(program, own, parameters, memory, shared, barriers)
        for own in threads.reshape(-1, 128 if program.has_specialised_warps else len(threads))
    ]
    for group in groups:
        for name, value in {"%ctaid.x": index, "%nctaid.x": blocks}.items():
            group.registers[name] = np.full(group.size, value, np.uint32)
    blocked = {group.run(): lambda: True for group in groups}
    with np.errstate(all="ignore"):
        while blocked:
            ready = next((run for run, can_go in blocked.items() if can_go()), None)
            assert ready is not None, f"{program.name} deadlocks"
            del blocked[ready]
            if can_go := next(ready, None):
                blocked[ready] = can_go
    return Block(sum(group.entries for group in groups).cumsum()[:-1], memory.read, memory.written)


class Barriers:
    """Barriers with a number, and those in shared memory. Both count arrivals and advance by phases."""

    def __init__(self, threads):
        self.threads, self.expected, self.arrived, self.phases = threads, {}, Counter(), Counter()

    def arrive(self, key, count):
        self.arrived[key] += count
        while self.arrived[key] >= self.expected[key]:
            self.arrived[key] -= self.expected[key]
            self.phases[key] += 1


@cache
def _register_bytes(name):
    return _REGISTER_BYTES.get(name.rstrip("0123456789"))


@cache
def _constant(text, kind, threads):
    """A register that was never written holds ones."""
    return np.full(threads, _literal(text if re.match(r"-?\d|global_smem", text) else "-1", kind))


def _literal(text, kind):
    if text.startswith("global_smem"):
        value = SHARED_START + int(text.partition("+")[2] or 0)
    elif re.match(r"-?\d+\.", text):
        return np.array(float(text), TYPES[kind])
    else:
        value = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    size = TYPES[kind].itemsize
    return (
        np.array(value != 0) if kind == "pred" else np.array(value % 256**size, BITS[size]).view(TYPES[kind])
    )


class Group:
    def __init__(self, program, threads, parameters, memory, shared, barriers):
        self.program, self.parameters, self.size = program, parameters, len(threads)
        self.memory, self.shared, self.barriers = memory, shared, barriers
        self.lanes, self.warps, self.first_lanes = threads % 32, threads // 32, (threads - threads[0]) & -32
        self.registers = {"%tid.x": threads.astype(np.uint32), "%laneid": self.lanes.astype(np.uint32)}
        self.active = slice(None)  # or a mask of the threads that run this instruction
        self.copies, self.products = [[]], [[]]  # asynchronous work, by the groups in which it was committed
        # How many warps began a straight run of code at each place, less those that ended one there.
        self.entries = np.zeros(len(program.code) + 1, np.int64)

    def read(self, name, kind):
        value, dtype = self.registers.get(name), TYPES[kind]
        if value is not None:
            return (value if value.itemsize == dtype.itemsize else value.astype(BITS[dtype.itemsize])).view(
                dtype
            )
        if name.startswith("!"):
            return ~self.read(name[1:], kind)
        if "_param_" in name:  # Its address is its number.
            return np.full(self.size, self.program.parameters.index(name), dtype)
        return _constant(name, kind, self.size)

    def write(self, name, value):
        size = _register_bytes(name) or value.itemsize
        if size != value.itemsize:
            value = value.astype(f"i{size}" if value.dtype.kind == "i" else f"u{size}")
        if not isinstance(self.active, slice) and name in self.registers:
            value = np.where(self.active, value, self.registers[name].view(value.dtype))
        self.registers[name] = value

    def address(self, arg, shared=True):
        base, _, offset = arg.strip("[]").partition("+")
        return self.read(base, "s32" if shared else "s64").astype(np.int64) + int(offset or 0)

    def run(self):
        """Wherever it must wait, yields a test of whether it may go on. Parted threads soon rejoin."""
        waiting = {0: np.ones(self.size, bool)}
        while waiting:
            place = min(waiting)
            threads = waiting.pop(place)
            everyone, warps = threads.all(), threads.reshape(-1, 32).any(1).sum()
            self.entries[place] += warps
            while place not in waiting:
                op, place = self.program.code[place], place + 1
                if op is None:  # skipped, in a sampled block
                    continue
                chosen = threads & self.read(op.guard, "pred") if op.guard else threads
                if op.name in ("bra", "brx", "ret"):
                    self._branch(op, chosen, waiting)
                    threads = threads & ~chosen
                    break
                self.active = slice(None) if everyone and chosen is threads else chosen
                if (chosen is threads or chosen.any()) and (can_go := self._execute(op)):
                    yield can_go
            self.entries[place] -= warps
            if threads.any():
                waiting[place] = waiting.get(place, False) | threads

    def _branch(self, op, threads, waiting):
        if op.name != "ret" and threads.any():
            label = op.args[-1]
            if op.name == "brx":
                label = self.program.jump_tables[label][self.read(op.args[0], "u32")[0]]
            waiting[self.program.labels[label]] = waiting.get(self.program.labels[label], False) | threads

    def _execute(self, op):
        try:
            return _HANDLERS[op.name](self, op)
        except Exception as error:
            error.add_note(f"in {self.program.name}: {op.text[:200]}")
            raise
