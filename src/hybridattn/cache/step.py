"""One step from its plan to its end: the batch's arrays, and the tasks that commit or undo it."""

from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hybridattn.cache.batch import Batch, Lease
from hybridattn.cache.journal import Task
from hybridattn.cache.sequences import Sequences
from hybridattn.cache.tensors import Tensors
from hybridattn.cache.transfer import Arrays, BatchBuffers, HostBatch, make_batch, to_device
from hybridattn.cache.windows import Copies, WindowStep
from hybridattn.cache.wishes import ANCHOR, BET, LIKELY, Wish

_REGULAR = Wish(BET)
_LATEST, _LATEST_AND_ONLY = Wish(LIKELY, provisional=True), Wish(ANCHOR, provisional=True)


class _Checkpoint(NamedTuple):
    place: int  # of its sequence in the batch
    length: int
    wish: Wish
    slot: int


class Step:
    """Sequences grow only in the commit, so a step that fails never exposes an unwritten row or state.

    Making a step changes nothing. Its `undo_tasks` are valid from then on, wherever `prepare` stops.
    """

    def __init__(
        self,
        sequences: Sequences,
        tensors: Tensors,
        ids: list[int],
        rows: list[int],
        counts: list[int],
        drafts: np.ndarray | None,
        buffers: BatchBuffers | None,
    ) -> None:
        self.ids, self._sequences, self._tensors, self._buffers = ids, sequences, tensors, buffers
        self._row_list, self._rows = rows, np.fromiter(rows, np.int64, len(rows))
        self._counts, self._drafts = np.fromiter(counts, np.int64, len(rows)), drafts
        self._starts = sequences.lengths[self._rows]
        self._ends = self._starts + self._counts
        self._host_lengths = tuple(counts), tuple(self._ends.tolist())
        self._pages = sequences.page_count(self._ends.item(self._ends.argmax())) if rows else 0
        if buffers is not None:
            buffers.check_room(
                tensors.sizes, sum(counts), len(rows), min(self._pages, sequences.pool.capacity)
            )
        self._tails, self._short = sequences.plan_room(self._rows, self._ends)
        self._filling = (self._ends % sequences.page_size < self._counts).nonzero()[0].tolist()
        self._layers, self._lease = tensors.layers, Lease(tensors.layers.stores)
        self._versions: list[int] | None = None  # set once layers may run
        self._planned: list[_Checkpoint] = []
        self._also_spare: list[_Checkpoint] = []
        self._old_spares: list[tuple[int, list[Tensor]]] = []
        self._windows: dict[int, WindowStep] = {}
        self._borrowed: dict[int, list[Tensor]] = {}

    def prepare(self, tokens: np.ndarray) -> Batch:
        sequences, tensors, buffers = self._sequences, self._tensors, self._buffers
        if self._tails:
            self._make_tails_private()
        for row, page_count in self._short:
            sequences.grow(row, page_count)
        if self._filling and sequences.checkpoints.capacity:
            self._plan_checkpoints()
        if tensors.windowed:
            self._plan_windows()
        arrays = self._describe(tokens)
        if buffers is None:
            parts, lengths = to_device(arrays, tensors.device), self._host_lengths
        else:
            parts, lengths = buffers.fill(arrays), None
        batch = make_batch(parts, tensors.sizes.spacings, lengths, self._lease)
        self._versions = self._layers.versions()
        return batch

    def _make_tails_private(self) -> None:
        pool = self._sequences.pool
        for row, page, _ in self._tails:
            if pool.holders[page] > 1:
                copy = pool.take()
                pool.tokens[copy] = pool.tokens[page]
                self._tensors.copy(self._tensors.paged, Copies([page], [copy]))
                self._sequences.pages[row][-1] = copy
                pool.release([page])
            elif page in pool.published:
                pool.withdraw(page)

    def _plan_checkpoints(self) -> None:
        sequences, checkpoints = self._sequences, self._sequences.checkpoints
        page_size, interval = sequences.page_size, checkpoints.interval
        wanted: list[tuple[Wish, int, int]] = []
        for n in self._filling:
            row, start, end = self._row_list[n], self._starts.item(n), self._ends.item(n)
            reuse = sequences.reuse[row]
            checkpoints.outgrow(reuse.latest_checkpoint, row)
            wishes = {}
            if start < reuse.prompt_length:
                wishes = {length: wish for length, wish in reuse.wishes.items() if start < length <= end}
            for length in range(end // interval * interval, start, -interval):
                wishes.setdefault(length, _REGULAR)
            # Save the last full page for both outcomes: all drafts kept, and all rejected.
            for last in (end,) if self._drafts is None else (end, end - self._drafts.item(n)):
                length = last - last % page_size
                if length > start and wishes.get(length, _REGULAR) is _REGULAR:
                    wishes[length] = _LATEST if reuse.prompt_length >= page_size else _LATEST_AND_ONLY
            wanted += [(wish, n, length) for length, wish in wishes.items()]
        wanted.sort(key=lambda entry: -entry[0].rank)
        for wish, n, length in wanted:
            slot = checkpoints.reserve(wish.rank)
            if slot is None:
                break
            self._planned.append(_Checkpoint(n, length, wish, slot))

    def _plan_windows(self) -> None:
        tensors = self._tensors
        for window, rings in tensors.sizes.rings.items():
            self._windows[window] = plan = WindowStep(
                rings, self._rows, self._starts, self._ends, self._pages
            )
            if plan.borrowed:
                self._borrowed[window] = borrowed = tensors.borrow(window, plan.borrowed)
                tensors.copy(borrowed, plan.loads, source=tensors.windowed[window])
        if self._borrowed:
            self._layers = tensors.layers_with(self._borrowed)
            self._lease.stores = self._layers.stores

    def _describe(self, tokens: np.ndarray) -> Arrays:
        sequences, sizes, counts, ends = self._sequences, self._tensors.sizes, self._counts, self._ends
        total, size, page_size = len(tokens), len(counts), sequences.page_size
        owners = np.arange(size)
        if total == size:  # A fast path for pure decoding, the most common step.
            bounds, lasts, positions = np.arange(size + 1, dtype=np.int32), owners, self._starts
        else:
            bounds = np.zeros(size + 1, np.int32)
            bounds[1:] = stops = counts.cumsum()
            lasts, owners = stops - 1, owners.repeat(counts)
            positions = np.arange(total) + (ends - stops).repeat(counts)
        page_index, page_row = np.divmod(positions, page_size)
        table = sequences.page_table(self._row_list, self._pages)
        row_slots = table[owners, page_index] * page_size + page_row
        sequences.pool.tokens.put(row_slots, tokens)
        save_slots = draft_slots = None
        if sizes.recurrent and (self._planned or self._drafts is not None):
            save_slots = np.full((1, total), -1, np.int32)
            if self._drafts is not None:
                draft_slots = self._describe_drafts(self._drafts, lasts, save_slots[0])
            self._describe_checkpoints(lasts, save_slots[0])
        arrays = list(
            HostBatch(
                tokens[None],
                positions.astype(np.int32)[None],
                row_slots.astype(np.int32),
                bounds,
                ends.astype(np.int32),
                lasts.astype(np.int32),
                sequences.slots[self._rows],
                np.logical_not(self._starts).astype(np.int32),
                table,
                save_slots,
                draft_slots,
            )
        )
        for every, window in sizes.spacings:
            own = table if window is None else self._windows[window].table
            slots = own[owners, page_index] * page_size + page_row
            if every > 1:
                slots = np.where((positions + 1) % every, -1, slots // every)
            arrays += slots.astype(np.int32), (ends // every).astype(np.int32), own.copy()
        return arrays

    def _describe_drafts(self, drafts: np.ndarray, lasts: np.ndarray, save_slots: np.ndarray) -> np.ndarray:
        """Arranges for the state before the drafts to be saved in the spare slot. Returns `draft_slots`."""
        sequences, tensors, rows, counts = self._sequences, self._tensors, self._rows, self._counts
        last_certain = lasts - drafts
        passing = (drafts > 0) & (drafts < counts)  # The kernel passes through that state, and can save it.
        save_slots[last_certain[passing]] = sequences.spare_slots[rows[passing]]
        copied = rows[drafts == counts]
        # If this step is undone, the last one's drafts can still be taken back.
        for slot in sequences.spare_slots[copied[sequences.drafts[copied] > 0]].tolist():
            self._old_spares.append((slot, [tensor[slot].clone() for tensor in tensors.slotted]))
        copies = Copies(sequences.slots[copied].tolist(), sequences.spare_slots[copied].tolist())
        tensors.copy(tensors.slotted, copies)
        place = np.arange(len(save_slots)) - (last_certain + 1).repeat(counts)
        log_rows = (rows * tensors.sizes.max_drafts).repeat(counts)
        return np.where(place >= 0, log_rows + place, -1).astype(np.int32)

    def _describe_checkpoints(self, lasts: np.ndarray, save_slots: np.ndarray) -> None:
        for checkpoint in self._planned:
            token = lasts.item(checkpoint.place) - (self._ends.item(checkpoint.place) - checkpoint.length)
            if save_slots.item(token) < 0:
                save_slots[token] = checkpoint.slot
            else:  # This token already saves to the spare slot, so the checkpoint is copied from there.
                self._also_spare.append(checkpoint)

    def skipped_layer(self) -> int | None:
        """A layer that has not run, and whose rows and slots still hold their last owner's data."""
        assert self._versions is not None
        # A replayed graph writes without PyTorch's knowledge.
        return self._layers.first_unwritten(self._versions) if self._buffers is None and self.ids else None

    def commit_tasks(self) -> list[Task]:
        """Tensors are written first, because the bookkeeping declares them valid."""
        tensors = self._tensors
        tasks: list[Task] = [self._lease.end]
        for n, _, _, slot in self._also_spare:
            spare = self._sequences.spare_slots.item(self._row_list[n])
            tasks.append(partial(tensors.copy, tensors.slotted, Copies([spare], [slot])))
        for window, plan in self._windows.items():
            first = tensors.sizes.first_checkpoint
            saves = [plan.save(n, slot - first, length) for n, length, _, slot in self._planned]
            copy = partial(tensors.copy, tensors.windowed[window], source=self._borrowed.get(window))
            tasks += [partial(copy, copies) for copies in (*saves, plan.homecoming)]
        return [*tasks, self._append]

    def _append(self) -> None:
        sequences, checkpoints = self._sequences, self._sequences.checkpoints
        sequences.lengths[self._rows] = self._ends
        sequences.drafts[self._rows] = 0 if self._drafts is None else self._drafts
        for n in self._filling:
            sequences.publish(self._row_list[n], self._starts.item(n), self._ends.item(n))
        for n, length, wish, slot in sorted(self._planned):
            row = self._row_list[n]
            page, reuse = sequences.pages[row][length // sequences.page_size - 1], sequences.reuse[row]
            if wish.provisional and page != reuse.latest_checkpoint:
                checkpoints.outgrow(reuse.latest_checkpoint, row)
                reuse.latest_checkpoint = page
            checkpoints.add(page, slot, row, wish)

    def undo_tasks(self) -> list[Task]:
        return [self._lease.end, self._note_losses, self._put_back]

    def _note_losses(self) -> None:
        if self._versions is None or not self._tensors.sizes.recurrent:
            return
        if self._buffers is not None or self._layers.states_changed(self._versions):
            self._sequences.lose(self.ids)

    def _put_back(self) -> None:
        sequences = self._sequences
        for slot, old in self._old_spares:
            for tensor, entry in zip(self._tensors.slotted, old):
                tensor[slot] = entry
        for row, page, _ in self._tails:
            pages, index = sequences.pages[row], sequences.lengths.item(row) // sequences.page_size
            sequences.pool.hold([page])
            sequences.pool.release([pages[index]])
            pages[index] = page
        for row, _ in self._short:
            sequences.truncate(row, sequences.lengths.item(row))
        for checkpoint in self._planned:
            sequences.checkpoints.free.give_back(checkpoint.slot)
