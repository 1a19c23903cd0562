"""`HybridCache`: every layer's pages and states, for all sequences."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from hybridattn.cache.batch import Batch, BatchBuffers, BatchShape, HostBatch, Lease
from hybridattn.cache.parts import Spec, check_count
from hybridattn.cache.prefix import Checkpoints, PagePool
from hybridattn.cache.sequences import Sequences, Tokens, read_tokens
from hybridattn.cache.step import Step
from hybridattn.cache.tensors import Storage
from hybridattn.ops.common import checks


class Usage(NamedTuple):
    """What a scheduler needs to know. A step can have `free_pages + evictable_pages` more pages."""

    sequences: int
    held_pages: int
    evictable_pages: int
    free_pages: int
    checkpoints: int
    free_checkpoints: int


class HybridCache:
    """Latent pages, indexer keys, and KDA and convolution states for all layers of a model.

    Use it from one thread, and on a GPU from one stream.

    Args:
        layers: each layer's `cache_spec`. Layer `i` is then called with `cache=batch.layer(i)`.
        pages: how many pages of `page_size` tokens all sequences share.
        max_sequences: how many sequences can live at once.
        checkpoints: how many recurrent states are kept for prefix reuse. Defaults to two a sequence.
        checkpoint_interval: tokens between the checkpoints that a long prompt leaves while slots are
            spare. A multiple of `page_size`; defaults to 16 pages.
        max_drafts: how many tokens of a step `rollback` can take back, in a model with KDA layers.
        dtype: that of the model's activations. States are float32, or float64 with float64.
        fp8: keep latent rows as FP8.

    Attributes:
        layers: each layer's tensors.
        footprint: bytes for each token, sequence and checkpoint.
    """

    def __init__(
        self,
        layers: Iterable[Spec],
        *,
        pages: int,
        max_sequences: int,
        page_size: int = 64,
        checkpoints: int | None = None,
        checkpoint_interval: int | None = None,
        max_drafts: int = 0,
        dtype: torch.dtype | None = None,
        fp8: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        for name, size in ("pages", pages), ("max_sequences", max_sequences), ("page_size", page_size):
            checks.positive(name, size)
        checkpoints = 2 * max_sequences if checkpoints is None else checkpoints
        interval = 16 * page_size if checkpoint_interval is None else checkpoint_interval
        check_count("checkpoints", checkpoints)
        check_count("max_drafts", max_drafts)
        checks.positive("checkpoint_interval", interval)
        if interval % page_size:
            raise ValueError(f"checkpoint_interval is {interval}, no multiple of the page_size {page_size}")
        if pages * page_size >= 2**31:
            raise ValueError(f"pages * page_size is {pages * page_size}, but must be below 2**31")
        self._storage = storage = Storage(
            layers,
            pages=pages,
            page_size=page_size,
            sequences=max_sequences,
            checkpoints=checkpoints,
            max_drafts=max_drafts,
            dtype=dtype or torch.get_default_dtype(),
            fp8=fp8,
            device=torch.get_default_device() if device is None else torch.device(device),
        )
        if not storage.layers:
            raise ValueError("layers must hold at least one layer's cache_spec")
        self.layers, self.footprint, self.page_size = storage.layers, storage.footprint, page_size
        self._recurrent = bool(storage.delta)
        checkpoints *= self._recurrent
        self._checkpoint_interval = interval if checkpoints else 0
        self._checkpoints = Checkpoints(
            range(storage.first_checkpoint, storage.first_checkpoint + checkpoints)
        )
        self._pool = PagePool(pages, page_size, self._checkpoints)
        self._sequences = Sequences(max_sequences, self._pool, storage)
        self._stepping = False

    def add(self, prompt: Tokens = (), *, namespace: Hashable = None) -> int:
        """Starts a sequence, and returns its id.

        The sequence already holds as much of `prompt` as can be reused, though never its last token.
        Feed it `prompt[cache.length(sequence):]`.

        Args:
            namespace: sequences share prefixes only within one. Put in it whatever else decides a token's
                activations (an adapter, an image), and the tenant, if tenants must not share.

        Raises:
            OutOfSlotsError: the cache holds `max_sequences` sequences.
        """
        self._expect_no_step("add")
        hash(namespace)  # An unhashable one must fail here, not when a step publishes its pages.
        tokens = read_tokens([prompt])[0].tolist()
        pages = self._pool.match(tokens[:-1], namespace)
        matched = len(pages) * self.page_size
        while self._recurrent and pages and pages[-1] not in self._checkpoints:
            pages.pop()
        sequence, row = self._sequences.add(pages, len(pages) * self.page_size, namespace)
        if self._recurrent and pages:
            self._storage.copy_slot(self._checkpoints.use(pages[-1]), int(self._sequences.slots[row]))
        # Later requests resume where this one left the tree, where it can be repeated, or after it.
        ends = (matched, len(tokens) - 1, len(tokens))
        self._sequences.landmarks[row] = tuple(sorted({end - end % self.page_size for end in ends}))
        return sequence

    def fork(self, sequence: int) -> int:
        """Starts a sequence with the same tokens, and returns its id. Pages are copied only when written.

        Raises:
            OutOfSlotsError: the cache holds `max_sequences` sequences.
        """
        self._expect_no_step("fork")
        return self._sequences.fork(*self._sequences.find([sequence]))

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its full pages and its checkpoints stay reusable until they are evicted."""
        self._expect_no_step("free")
        self._sequences.remove(sequence)

    def evict(self, pages: int | None = None) -> int:
        """Forgets the least recently used pages that no sequence holds, by default all. Returns how many.

        Steps do this themselves when they need room.
        """
        self._expect_no_step("evict")
        evictable = len(self._pool.idle)
        pages = evictable if pages is None else min(check_count("pages", pages), evictable)
        self._pool.evict(pages)
        return pages

    def length(self, sequence: int) -> int:
        """How many tokens the cache holds of a sequence."""
        return int(self._sequences.lengths[self._sequences.find([sequence])[0]])

    @property
    def usage(self) -> Usage:
        pool, checkpoints = self._pool, self._checkpoints
        pages = int(np.count_nonzero(pool.holders)), len(pool.idle), len(pool.free)
        return Usage(len(self._sequences.rows), *pages, len(checkpoints), len(checkpoints.free))

    @contextmanager
    def step(
        self,
        tokens: Mapping[int, Tokens],
        *,
        drafts: Mapping[int, int] | None = None,
        buffers: BatchBuffers | None = None,
    ) -> Iterator[Batch]:
        """Appends tokens to sequences. Run every layer once on the batch, inside the `with` block.

        If the block raises, the tokens are not appended. If a KDA layer had run by then, the step's
        sequences have lost their state, and can only be freed.

        Args:
            tokens: the new token ids of each sequence: any mix of prefill chunks and single tokens.
            drafts: for some sequences, how many of their last new tokens `rollback` may take back.
            buffers: fixed tensors to refill, in place of new ones.

        Raises:
            OutOfPagesError: eviction cannot free enough pages. Nothing has changed.
        """
        self._expect_no_step("step")
        sequences, storage = self._sequences, self._storage
        if not isinstance(tokens, Mapping):
            raise TypeError(
                f"tokens must map sequences to their new tokens, not be a {type(tokens).__name__}"
            )
        rows = np.array(sequences.find(tokens), np.int64)
        ids, counts = read_tokens(tokens.values())
        if np.count_nonzero(counts) < len(counts):
            raise ValueError(f"tokens holds no token for sequence {list(tokens)[counts.argmin()]}")
        draft_counts = self._count_drafts(tokens, counts, drafts) if drafts else None
        step = Step(sequences, self._checkpoints, storage, rows, counts, draft_counts)
        pages = sequences.page_count(max(step.host_lengths[1], default=0))
        if buffers is not None:
            buffers.check_room(self, len(ids), len(rows), min(pages, len(self._pool.holders)))
        step.reserve(self._checkpoint_interval)

        lease, versions = Lease(self.layers), None
        self._stepping = True
        try:
            drafting = draft_counts is not None
            shape = BatchShape(
                len(ids), len(rows), pages, drafting or bool(step.planned), drafting, tuple(storage.spacings)
            )
            host = HostBatch(shape if buffers is None else buffers.shape)
            step.describe(host, ids, self._pool.tokens)
            versions = storage.versions()
            yield host.finish(storage.device, buffers, step.host_lengths, lease)
            # A replayed graph writes without PyTorch's knowledge.
            if buffers is None and len(rows):
                storage.expect_written(versions)
        except BaseException:
            step.abort()
            if versions and self._recurrent and (buffers is not None or storage.states_changed(versions)):
                sequences.lost.update(tokens)
            raise
        else:
            step.commit()
        finally:
            self._stepping, lease.stores = False, None

    def rollback(self, rejected: Mapping[int, int]) -> None:
        """Takes back each sequence's last `rejected[sequence]` tokens.

        With KDA layers, these must be drafts of the sequence's latest step, and the drafts that are kept
        become final. The state before the drafts is advanced over the kept ones' recorded inputs.
        """
        self._expect_no_step("rollback")
        sequences = self._sequences
        rows = sequences.find(rejected)
        limits = (sequences.drafts if self._recurrent else sequences.lengths)[rows].tolist()
        for (sequence, count), limit in zip(rejected.items(), limits):
            if check_count(f"rejected[{sequence}]", count) > limit:
                kind = "drafts" if self._recurrent else "tokens"
                raise ValueError(
                    f"cannot take back {count} tokens of sequence {sequence}: it has {limit} {kind}"
                )
        replays = []
        for row, count, limit in zip(rows, rejected.values(), limits):
            sequences.truncate(row, sequences.lengths.item(row) - int(count))
            sequences.drafts[row] = 0
            if self._recurrent and count:
                sequences.slots[row], sequences.spare_slots[row] = (
                    sequences.spare_slots[row],
                    sequences.slots[row],
                )
                if count < limit:
                    replays.append((row, limit - count))
        if replays:
            replayed, kept = np.array(replays).T
            fresh = sequences.lengths[replayed] == kept
            self._storage.replay_drafts(replayed, kept, sequences.slots[replayed], fresh)

    def buffers(self, *, tokens: int, sequences: int, max_length: int) -> BatchBuffers:
        """Fixed tensors for steps of up to `tokens` new tokens of `sequences` sequences.

        Steps that are given them pad their batch to that size, so a graph captured on one replays on all.
        """
        for name, size in ("tokens", tokens), ("sequences", sequences), ("max_length", max_length):
            checks.positive(name, size)
        pages = min(self._sequences.page_count(max_length), len(self._pool.holders))
        drafts = self._recurrent and self._storage.max_drafts > 0
        shape = BatchShape(
            tokens,
            sequences + 1,
            pages,
            drafts or self._checkpoint_interval > 0,
            drafts,
            tuple(self._storage.spacings),
        )
        return BatchBuffers(self, shape, self._storage.device)

    def _count_drafts(
        self, order: Iterable[int], counts: np.ndarray, drafts: Mapping[int, int]
    ) -> np.ndarray | None:
        places = {sequence: n for n, sequence in enumerate(order)}
        draft_counts, limit = np.zeros_like(counts), self._storage.max_drafts
        for sequence, count in drafts.items():
            if sequence not in places:
                raise ValueError(f"drafts names sequence {sequence}, which is not in tokens")
            new = counts[places[sequence]]
            if check_count(f"drafts[{sequence}]", count) > new:
                raise ValueError(f"drafts[{sequence}] is {count}, but the sequence has {new} new tokens")
            if self._recurrent:  # Pages alone can be cut anywhere, with nothing recorded.
                if count > limit:
                    raise ValueError(f"drafts[{sequence}] is {count}, but the cache's max_drafts is {limit}")
                draft_counts[places[sequence]] = count
        return draft_counts if draft_counts.any() else None

    def _expect_no_step(self, method: str) -> None:
        if self._stepping:
            raise RuntimeError(f"{method} cannot be called inside a step; leave the `with` block first")
