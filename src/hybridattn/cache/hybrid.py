"""`HybridCache`: every layer's pages and states, for all sequences."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from hybridattn.cache.batch import Batch
from hybridattn.cache.checkpoints import Checkpoints
from hybridattn.cache.export import check_fit, copy_in, copy_out
from hybridattn.cache.journal import Journal, WatchedExit
from hybridattn.cache.parts import Spec, check_count
from hybridattn.cache.prefix import PagePool
from hybridattn.cache.rollback import count_drafts, rollback_tasks
from hybridattn.cache.saved import SavedSequence
from hybridattn.cache.sequences import Reuse, Sequences, Tokens, read_tokens
from hybridattn.cache.sizes import Sizes
from hybridattn.cache.step import Step
from hybridattn.cache.tensors import Tensors
from hybridattn.cache.transfer import BatchBuffers
from hybridattn.cache.windows import Copies
from hybridattn.cache.wishes import Fork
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
    """The pages, windows and recurrent states of all layers of a model.

    Use it from one thread, and on a GPU from one stream. Whatever exception or interrupt ends a call, the
    call has either its whole effect or none.

    Args:
        layers: each layer's `cache_spec`. Layer `i` is then called with `cache=batch.layer(i)`.
        pages: how many pages of `page_size` tokens all sequences share.
        max_sequences: how many sequences can live at once.
        page_size: defaults to 64, or to the least multiple of it that holds whole rows of every layer.
        checkpoints: how many copies of a sequence's states and windows are kept for prefix reuse. Defaults
            to two a sequence, or more where that takes at most a GiB.
        checkpoint_interval: tokens between the checkpoints that a long prompt leaves while slots are
            spare. A multiple of `page_size`; defaults to 16 pages.
        max_drafts: how many tokens of a step `rollback` can take back, in a model with states or windows.
        step_tokens: new tokens for which windows keep room; defaults to 32 pages. A longer step borrows
            memory while it runs.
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
        page_size: int | None = None,
        checkpoints: int | None = None,
        checkpoint_interval: int | None = None,
        max_drafts: int = 0,
        step_tokens: int | None = None,
        dtype: torch.dtype | None = None,
        fp8: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        self._sizes = sizes = Sizes(
            layers,
            pages=pages,
            sequences=max_sequences,
            page_size=page_size,
            checkpoints=checkpoints,
            checkpoint_interval=checkpoint_interval,
            max_drafts=max_drafts,
            step_tokens=step_tokens,
            dtype=dtype or torch.get_default_dtype(),
            fp8=fp8,
        )
        self._tensors = Tensors(sizes, torch.get_default_device() if device is None else torch.device(device))
        self.layers, self.footprint = self._tensors.layers.stores, sizes.footprint()
        self.page_size = sizes.page_size
        slots = range(sizes.first_checkpoint, sizes.first_checkpoint + sizes.checkpoints)
        self._checkpoints = Checkpoints(slots, self.page_size, sizes.interval)
        self._pool = PagePool(pages, self.page_size, self._checkpoints)
        self._sequences = Sequences(max_sequences, self._pool, self._checkpoints)
        self._journal = Journal(self._sequences.recount, self._sequences.lose)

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
        tokens = read_tokens([prompt])[0]
        sequences, checkpoints = self._sequences, self._checkpoints
        pages = self._pool.match(tokens[:-1], namespace)
        fork = Fork(len(pages), len(self._pool.published[pages[-1]].children) if pages else 0)
        pages = self._resumable(pages)
        sequence, length = sequences.new_id(), len(pages) * self.page_size
        undo = [partial(sequences.remove, sequence)]
        try:
            self._journal.open(undo)
            reuse = Reuse(namespace, {}, len(tokens))
            row = sequences.add(sequence, pages, length, reuse)
            if checkpoints.capacity:
                if pages:
                    self._tensors.restore(checkpoints.slot(pages[-1]), length, row, sequences.slots.item(row))
                reuse.wishes = checkpoints.plan_prompt(row, tokens, namespace, pages, fork)
            self._journal.close()
            return sequence
        except BaseException:
            # Undo even after `close`: the caller never got the id, so it could not free the sequence.
            self._journal.open(undo)
            raise

    def fork(self, sequence: int) -> int:
        """Starts a sequence with the same tokens, and returns its id. Pages are copied only when written.

        Raises:
            OutOfSlotsError: the cache holds `max_sequences` sequences.
        """
        self._expect_no_step("fork")
        sequences, tensors = self._sequences, self._tensors
        (source,) = sequences.find([sequence])
        fork, length = sequences.new_id(), sequences.lengths.item(source)
        undo = [partial(sequences.remove, fork)]
        try:
            self._journal.open(undo)
            reuse = replace(sequences.reuse[source], latest_checkpoint=-1)
            row = sequences.add(fork, sequences.pages[source], length, reuse)
            sequences.writable[source], sequences.drafts[row] = 0, sequences.drafts[source]
            tensors.copy_windows(source, row, length)
            tensors.copy(tensors.slotted, Copies([sequences.slots.item(source)], [sequences.slots.item(row)]))
            if sequences.drafts[source]:
                spares = Copies([sequences.spare_slots.item(source)], [sequences.spare_slots.item(row)])
                tensors.copy(tensors.slotted, spares)
                tensors.copy(tensors.logs, Copies([source], [row]))
            self._journal.close()
            return fork
        except BaseException:
            self._journal.open(undo)
            raise

    def export(self, sequence: int) -> SavedSequence:
        """A copy of all that the cache holds of a sequence, for `restore` in any cache of the same layers."""
        self._expect_no_step("export")
        return copy_out(self._sequences, self._tensors, *self._sequences.find([sequence]))

    def restore(self, saved: SavedSequence, *, namespace: Hashable = None) -> int:
        """Starts a sequence from an exported one, and returns its id.

        Its full pages can be reused. If it ends with a page, it also leaves a checkpoint.

        Raises:
            SavedSequenceError: its tensors are not those of these layers, with this dtype and `fp8`.
            CacheFullError: there is no room for it.
        """
        self._expect_no_step("restore")
        hash(namespace)
        check_fit(self._tensors, saved)
        sequences = self._sequences
        sequence = sequences.new_id()
        undo = [partial(sequences.remove, sequence)]
        try:
            self._journal.open(undo)
            row = sequences.add(sequence, (), 0, Reuse(namespace, {}, prompt_length=0))
            copy_in(sequences, self._tensors, row, saved)
            self._journal.close()
            return sequence
        except BaseException:
            self._journal.open(undo)
            raise

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its full pages and its checkpoints stay reusable until they are evicted."""
        self._expect_no_step("free")
        if sequence not in self._sequences.lost:
            self._sequences.find([sequence])
        self._journal.run([partial(self._sequences.remove, sequence)])

    def evict(self, pages: int | None = None) -> int:
        """Forgets the least recently used pages that no sequence holds, by default all. Returns how many.

        Steps do this themselves when they need room.
        """
        self._expect_no_step("evict")
        evictable = len(self._pool.idle)
        pages = evictable if pages is None else min(check_count("pages", pages), evictable)
        self._journal.run([lambda: self._pool.evict(len(self._pool.idle) - (evictable - pages))])
        return pages

    def evict_unreachable(self) -> None:
        """Forgets the unheld pages that no checkpoint follows, since no prompt can reuse them.

        Their memory is then used again before any that has never been touched.
        """
        self._expect_no_step("evict_unreachable")
        if self._sizes.forgets:
            self._journal.run([self._pool.evict_dead_ends])

    def held_prefix(self, prompt: Tokens, namespace: Hashable = None) -> int:
        """How many pages of `prompt` `add` would share with live sequences, and so need not allocate."""
        self._journal.settle()
        pages = self._resumable(self._pool.match(read_tokens([prompt])[0][:-1], namespace))
        return sum(page in self._pool.holders for page in pages)

    def length(self, sequence: int) -> int:
        """How many tokens the cache holds of a sequence."""
        self._journal.settle()
        return self._sequences.lengths.item(*self._sequences.find([sequence]))

    @property
    def sequences(self) -> list[int]:
        """The ids of the live sequences, oldest first."""
        self._journal.settle()
        return list(self._sequences.rows)

    @property
    def usage(self) -> Usage:
        self._journal.settle()
        pool, checkpoints = self._pool, self._checkpoints
        pages = len(pool.holders), len(pool.idle), len(pool.free)
        return Usage(len(self._sequences.rows), *pages, len(checkpoints), len(checkpoints.free))

    def step(
        self,
        tokens: Mapping[int, Tokens],
        *,
        drafts: Mapping[int, int] | None = None,
        buffers: BatchBuffers | None = None,
    ) -> AbstractContextManager[Batch]:
        """Appends tokens to sequences. Run every layer once on the batch, inside the `with` block.

        If the block raises, the tokens are not appended. If a recurrent layer had run by then, the step's
        sequences have lost their state, and can only be freed.

        Args:
            tokens: the new token ids of each sequence: any mix of prefill chunks and single tokens.
            drafts: for some sequences, how many of their last new tokens `rollback` may take back.
            buffers: fixed tensors to refill, in place of new ones.

        Raises:
            OutOfPagesError: eviction cannot free enough pages. Nothing has changed.
        """
        return _StepBlock(self._journal, partial(self._begin_step, tokens, drafts, buffers))

    def _begin_step(
        self, tokens: Mapping[int, Tokens], drafts: Mapping[int, int] | None, buffers: BatchBuffers | None
    ) -> tuple[Step, Batch]:
        self._expect_no_step("step")
        if not isinstance(tokens, Mapping):
            raise TypeError(
                f"tokens must map sequences to their new tokens, not be a {type(tokens).__name__}"
            )
        ids = list(tokens)
        rows = self._sequences.find(ids)
        packed, counts = read_tokens(tokens.values())
        if not all(counts):
            raise ValueError(f"tokens holds no token for sequence {ids[counts.index(0)]}")
        draft_counts = count_drafts(self._sizes, ids, counts, drafts) if drafts else None
        step = Step(self._sequences, self._tensors, ids, rows, counts, draft_counts, buffers)
        self._journal.open(step.undo_tasks(), ids)
        return step, step.prepare(packed)

    def rollback(self, rejected: Mapping[int, int]) -> None:
        """Takes back each sequence's last `rejected[sequence]` tokens.

        With states or windows, these must be drafts of the sequence's latest step, and the drafts that are
        kept become final. The state before the drafts is advanced over the kept ones' recorded inputs.
        """
        self._expect_no_step("rollback")
        self._journal.run(rollback_tasks(self._sequences, self._tensors, rejected), list(rejected))

    def buffers(self, *, tokens: int, sequences: int, max_length: int) -> BatchBuffers:
        """Fixed tensors for steps of up to `tokens` new tokens of `sequences` sequences.

        Steps that are given them pad their batch to that size, so a graph captured on one replays on all.
        """
        for name, size in ("tokens", tokens), ("sequences", sequences), ("max_length", max_length):
            checks.positive(name, size)
        sizes = self._sizes
        if sizes.rings and tokens > sizes.step_tokens:
            raise ValueError(
                f"tokens is {tokens}, but windows have fixed room for {sizes.step_tokens}; "
                f"make the cache with step_tokens={tokens}"
            )
        pages = min(self._sequences.page_count(max_length), sizes.pages)
        return BatchBuffers(sizes, tokens, sequences, pages, self._tensors.device)

    def _resumable(self, pages: list[int]) -> list[int]:
        """Cuts a match back to the last page from which a sequence can resume."""
        while self._sizes.forgets and pages and pages[-1] not in self._checkpoints:
            pages.pop()
        return pages

    def _expect_no_step(self, method: str) -> None:
        if not self._journal.settle():
            raise RuntimeError(f"{method} cannot be called inside a step; leave the `with` block first")


class _StepBlock:
    """What `HybridCache.step` returns."""

    block: Callable[[], object] | None = None  # See `WatchedExit`.

    def __init__(self, journal: Journal, begin: Callable[[], tuple[Step, Batch]]) -> None:
        self._journal, self._begin = journal, begin

    def __enter__(self) -> Batch:
        self._step, batch = self._begin()
        # Without a `with` statement, as in an `ExitStack`, the step is open for as long as this object lives.
        self._journal.wait_for(self.block if self.block and self.block() else weakref.ref(self))
        return batch

    @WatchedExit
    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        step = self.__dict__.pop("_step")  # An ended step must not keep borrowed tensors alive.
        skipped = None if error_type else step.skipped_layer()
        failed = error_type is not None or skipped is not None
        self._journal.run(step.undo_tasks() if failed else step.commit_tasks(), step.ids)
        if skipped is not None:
            raise RuntimeError(f"the step ended, but no layer ran with cache=batch.layer({skipped})")
