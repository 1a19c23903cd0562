"""One step from its plan to its end: the batch's arrays, and the tasks that commit or undo it."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hybridattn.cache.batch import Batch, BatchBuffers, BatchShape, HostBatch, Lease
from hybridattn.cache.journal import Task
from hybridattn.cache.sequences import Sequences
from hybridattn.cache.tensors import Tensors
from hybridattn.cache.windows import Copies, WindowStep
from hybridattn.cache.wishes import ANCHOR, BET, LIKELY, Wish

_REGULAR = Wish(BET)
_LATEST, _LATEST_AND_ONLY = Wish(LIKELY, provisional=True), Wish(ANCHOR, provisional=True)


class _Checkpoint(NamedTuple):
    place: int  # of its sequence in the batch
    length: int
    wish: Wish
    slot: int = -1


class Step:
    """Sequences grow only in the commit, so a step that never ran leaves no unwritten row or state in sight.

    Making a step changes nothing. Its `undo_tasks` are right from then on, wherever `prepare` stops.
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
        self._row_list, self._rows = rows, np.array(rows, np.int64)
        self._counts, self._drafts = np.array(counts, np.int64), drafts
        self._starts = sequences.lengths[self._rows]
        self._ends = self._starts + self._counts
        self._host_lengths = tuple(counts), tuple(self._ends.tolist())
        self._pages = sequences.page_count(self._ends.item(self._ends.argmax())) if rows else 0
        if buffers is not None:
            buffers.check_room(tensors, sum(counts), len(rows), min(self._pages, sequences.pool.capacity))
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
        sizes = tensors.sizes
        drafting = self._drafts is not None and sizes.recurrent
        saving = drafting or (bool(self._planned) and sizes.recurrent)
        shape = BatchShape(len(tokens), len(self._rows), self._pages, saving, drafting, sizes.spacings)
        host = HostBatch(shape if buffers is None else buffers.shape)
        self._describe(host, tokens)
        if drafting:
            self._describe_drafts(host)
        if saving:
            self._describe_checkpoints(host)
        batch = host.finish(tensors.device, buffers, self._host_lengths, self._lease)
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
        wanted: list[_Checkpoint] = []
        for n in self._filling:
            row, start, end = self._row_list[n], self._starts.item(n), self._ends.item(n)
            reuse = sequences.reuse[row]
            checkpoints.outgrow(reuse.latest_checkpoint, row)
            wishes = {length: wish for length, wish in reuse.wishes.items() if start < length <= end}
            for length in range(end // interval * interval, start, -interval):
                wishes.setdefault(length, _REGULAR)
            # The last full page, whether the drafts are kept or not.
            for last in (end,) if self._drafts is None else (end, end - self._drafts.item(n)):
                length = last - last % page_size
                if length > start and wishes.get(length, _REGULAR) is _REGULAR:
                    wishes[length] = _LATEST if reuse.anchored else _LATEST_AND_ONLY
            wanted += [_Checkpoint(n, length, wish) for length, wish in wishes.items()]
        wanted.sort(key=attrgetter("wish.rank"), reverse=True)
        for n, length, wish, _ in wanted:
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

    def _describe(self, host: HostBatch, tokens: np.ndarray) -> None:
        sequences, counts, ends = self._sequences, self._counts, self._ends
        total, size, page_size = len(tokens), len(counts), sequences.page_size
        owners = np.arange(size)
        if total == size:  # Pure decoding is the common step, and the one that cannot wait.
            bounds, lasts, positions = owners + 1, owners, self._starts
        else:
            bounds = counts.cumsum()
            lasts, owners = bounds - 1, owners.repeat(counts)
            positions = np.arange(total) + (ends - bounds).repeat(counts)
        page_index, page_row = np.divmod(positions, page_size)
        table = sequences.page_table(self._row_list, self._pages)
        row_slots = table[owners, page_index] * page_size + page_row
        sequences.pool.tokens.put(row_slots, tokens)
        host.tokens[0, :total], host.positions[0, :total] = tokens, positions
        host.row_slots[:total] = row_slots
        host.cu_seqlens[1 : size + 1], host.last_tokens[:size] = bounds, lasts
        host.seq_lens[:size], host.fresh[:size] = ends, self._starts == 0
        host.state_slots[:size] = sequences.slots[self._rows]
        host.page_table[:size, : self._pages] = table
        for (every, window), layout in host.layouts.items():
            own = table if window is None else self._windows[window].table
            token_slots = own[owners, page_index] * page_size + page_row
            layout.row_slots[:total] = np.where((positions + 1) % every, -1, token_slots // every)
            layout.seq_lens[:size], layout.page_table[:size, : self._pages] = ends // every, own

    def _describe_drafts(self, host: HostBatch) -> None:
        sequences, tensors, rows, counts = self._sequences, self._tensors, self._rows, self._counts
        drafts = self._drafts
        assert drafts is not None
        first_drafts = counts.cumsum() - drafts
        place = np.arange(counts.sum()) - first_drafts.repeat(counts)
        log_rows = (rows * tensors.sizes.max_drafts).repeat(counts)
        host.draft_slots[: len(place)] = np.where(place >= 0, log_rows + place, -1)
        # The state before the drafts goes to the spare slot: from the kernel if it passes through that state.
        passing = (drafts > 0) & (drafts < counts)
        host.save_slots[0, first_drafts[passing] - 1] = sequences.spare_slots[rows[passing]]
        copied = rows[drafts == counts]
        # If this step is undone, the last one's drafts can still be taken back.
        for slot in sequences.spare_slots[copied[sequences.drafts[copied] > 0]].tolist():
            self._old_spares.append((slot, [tensor[slot].clone() for tensor in tensors.slotted]))
        copies = Copies(sequences.slots[copied].tolist(), sequences.spare_slots[copied].tolist())
        tensors.copy(tensors.slotted, copies)

    def _describe_checkpoints(self, host: HostBatch) -> None:
        for checkpoint in self._planned:
            n = checkpoint.place
            token = host.last_tokens.item(n) - (self._ends.item(n) - checkpoint.length)
            if host.save_slots.item(0, token) < 0:
                host.save_slots[0, token] = checkpoint.slot
            else:  # A token saves to one slot, and this one already fills the spare.
                self._also_spare.append(checkpoint)

    def skipped_layer(self) -> int | None:
        """A layer that has not run, and whose rows and slots still hold their last owner's data."""
        assert self._versions is not None
        # A replayed graph writes without PyTorch's knowledge.
        return self._layers.first_unwritten(self._versions) if self._buffers is None and self.ids else None

    def commit_tasks(self) -> list[Task]:
        """The tensors come first, because the books vouch for them."""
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
