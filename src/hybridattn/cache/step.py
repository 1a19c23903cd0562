"""One step from its plan to its end: the batch's arrays, and the checkpoints taken on the way."""

from typing import NamedTuple

import numpy as np

from hybridattn.cache.batch import HostBatch
from hybridattn.cache.prefix import Checkpoints
from hybridattn.cache.sequences import Sequences
from hybridattn.cache.tensors import Storage


class _Checkpoint(NamedTuple):
    sequence: int  # its place in the batch
    length: int
    slot: int
    wanted: bool
    provisional: bool


class Step:
    """Sequences grow only in `commit`, so a step that never ran leaves no unwritten row or state in sight."""

    def __init__(
        self,
        sequences: Sequences,
        checkpoints: Checkpoints,
        storage: Storage,
        rows: np.ndarray,
        counts: np.ndarray,
        drafts: np.ndarray | None,
    ) -> None:
        self._sequences, self._checkpoints, self._storage = sequences, checkpoints, storage
        self._rows, self._counts = rows, counts
        self._drafts = np.zeros(len(rows), np.int64) if drafts is None else drafts
        self._drafting = drafts is not None
        self._starts = sequences.lengths[rows]
        self.ends = self._starts + counts
        self.host_lengths = tuple(counts.tolist()), tuple(self.ends.tolist())
        self._filling: list[int] = []
        self.planned: list[_Checkpoint] = []
        self._also_spare: list[_Checkpoint] = []

    def reserve(self, checkpoint_interval: int) -> None:
        """Takes pages and checkpoint slots. Only the first can fail, and then nothing has changed."""
        self._sequences.make_room(self._rows, self.ends)
        self._filling = (self.ends % self._sequences.page_size < self._counts).nonzero()[0].tolist()
        if checkpoint_interval:
            self._plan_checkpoints(checkpoint_interval)

    def _plan_checkpoints(self, interval: int) -> None:
        sequences, checkpoints = self._sequences, self._checkpoints
        wishes: list[tuple[int, int, bool, bool]] = []
        bets: list[tuple[int, int, bool, bool]] = []
        for n in self._filling:
            row, start, end = self._rows.item(n), self._starts.item(n), self.ends.item(n)
            # The last full page, whether the drafts are kept or not.
            lasts = {length - length % sequences.page_size for length in (end, end - self._drafts.item(n))}
            landmarks = [length for length in sequences.landmarks[row] if start < length <= end]
            checkpoints.supersede(sequences.latest_checkpoint[row])
            wishes += [(n, length, True, False) for length in landmarks]
            wishes += [(n, length, True, True) for length in lasts.difference(landmarks) if length > start]
            regular = range(end // interval * interval, start, -interval)
            bets += [(n, length, False, False) for length in regular if length not in (*landmarks, *lasts)]
        for n, length, wanted, provisional in wishes + bets:
            slot = checkpoints.reserve(wanted=wanted)
            if slot is None:
                break
            self.planned.append(_Checkpoint(n, length, slot, wanted, provisional))

    def describe(self, host: HostBatch, tokens: np.ndarray, page_tokens: np.ndarray) -> None:
        sequences, rows, counts = self._sequences, self._rows, self._counts
        total, size = len(tokens), len(rows)
        if total == size:  # Pure decoding is the common step, and the one that cannot wait.
            bounds, positions, owners = np.arange(1, size + 1), self._starts, rows
        else:
            bounds = counts.cumsum()
            positions, owners = np.arange(total) + (self.ends - bounds).repeat(counts), rows.repeat(counts)
        page_index, page_row = np.divmod(positions, sequences.page_size)
        row_slots = sequences.table[owners, page_index] * sequences.page_size + page_row
        page_tokens.put(row_slots, tokens)
        host.tokens[0, :total], host.positions[0, :total] = tokens, positions
        host.row_slots[:total] = row_slots
        host.cu_seqlens[1 : size + 1], host.last_tokens[:size] = bounds, bounds - 1
        host.seq_lens[:size], host.fresh[:size] = self.ends, self._starts == 0
        host.state_slots[:size] = sequences.slots[rows]
        host.page_table[:size] = sequences.table[rows, : host.shape.pages]
        for (every, _), layout in host.layouts.items():
            layout.row_slots[:total] = np.where((positions + 1) % every, -1, row_slots // every)
            layout.seq_lens[:size], layout.page_table[:size] = self.ends // every, host.page_table[:size]
        if self._drafting:
            self._describe_drafts(host, bounds)
        for checkpoint in self.planned:
            token = (
                bounds.item(checkpoint.sequence)
                - 1
                - (self.ends.item(checkpoint.sequence) - checkpoint.length)
            )
            if host.save_slots[0, token] < 0:
                host.save_slots[0, token] = checkpoint.slot
            else:  # A token saves to one slot, and this one already fills the spare.
                self._also_spare.append(checkpoint)

    def _describe_drafts(self, host: HostBatch, bounds: np.ndarray) -> None:
        sequences, rows, counts, drafts = self._sequences, self._rows, self._counts, self._drafts
        first_drafts = bounds - drafts
        place = np.arange(counts.sum()) - first_drafts.repeat(counts)
        log_rows = (rows * self._storage.max_drafts).repeat(counts)
        host.draft_slots[: len(place)] = np.where(place >= 0, log_rows + place, -1)
        # The state before the drafts goes to the spare slot: from the kernel if it passes through that state.
        passing = (drafts > 0) & (drafts < counts)
        host.save_slots[0, first_drafts[passing] - 1] = sequences.spare_slots[rows[passing]]
        for row in rows[drafts == counts]:
            self._storage.copy_slot(int(sequences.slots[row]), int(sequences.spare_slots[row]))
            sequences.drafts[row] = 0

    def commit(self) -> None:
        sequences, rows = self._sequences, self._rows
        sequences.lengths[rows], sequences.drafts[rows] = self.ends, self._drafts
        for n in self._filling:
            sequences.publish(int(rows[n]), int(self._starts[n]), int(self.ends[n]))
        for checkpoint in self._also_spare:
            self._storage.copy_slot(int(sequences.spare_slots[rows[checkpoint.sequence]]), checkpoint.slot)
        for n, length, slot, wanted, provisional in sorted(self.planned):
            page = int(sequences.table[rows[n], length // sequences.page_size - 1])
            if provisional:
                self._checkpoints.supersede(sequences.latest_checkpoint[rows[n]])
                sequences.latest_checkpoint[rows[n]] = page
            self._checkpoints.add(page, slot, wanted=wanted, provisional=provisional)

    def abort(self) -> None:
        for row, start, end in zip(self._rows.tolist(), self._starts.tolist(), self.ends.tolist()):
            self._sequences.truncate(row, start, held_length=end)
        self._checkpoints.free += [checkpoint.slot for checkpoint in self.planned]
