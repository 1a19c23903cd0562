"""One step of the engine: run the scheduler's plan, choose tokens, and survive whatever fails."""

import traceback
from collections import Counter, deque
from contextlib import nullcontext

import torch
from torch import Tensor

from hybridattn.cache import HybridCache, OutOfPagesError
from hybridattn.engine.job import Job
from hybridattn.engine.requests import FinishReason, Request, Update
from hybridattn.engine.runner import Runner
from hybridattn.engine.sampling import best_tokens
from hybridattn.engine.scheduler import Scheduler, Share

_TRIM_PAGES = 64  # Looking for unreachable pages takes a walk, so this many must be evictable since the last.


class Loop:
    """Other threads may append to `arrivals` and `cancellations`. All else belongs to the stepping thread."""

    def __init__(self, runner: Runner, cache: HybridCache, max_sequences: int, step_tokens: int) -> None:
        self._runner, self._cache = runner, cache
        self.totals: Counter[str] = Counter()
        self.scheduler = Scheduler(cache, runner.rotaries, max_sequences, step_tokens, self.totals)
        self.arrivals: deque[Job] = deque()
        self.cancellations: deque[Request] = deque()
        self.jobs: dict[Request, Job] = {}  # those that have not finished
        self.news: dict[Job, None] = {}  # those that the next updates tell of
        self.usage = cache.usage
        self._trim_at = _TRIM_PAGES

    def receive(self) -> None:
        # A cancellation that arrives meanwhile may be for a request that is not yet among the jobs.
        cancelled = len(self.cancellations)
        while self.arrivals:
            self.jobs[self.arrivals[0].request] = self.arrivals[0]
            self.scheduler.waiting.append(self.arrivals.popleft())
        for _ in range(cancelled):
            if (known := self.jobs.get(self.cancellations.popleft())) is not None:
                self._finish(known, "cancelled")
        if cancelled:
            self.usage = self._cache.usage

    @torch.inference_mode()
    def advance(self) -> None:
        self.receive()
        shares = self.scheduler.plan()
        while shares:
            try:
                self._accept(shares, self._run(shares))
            except OutOfPagesError as error:  # Nothing has run, and nothing has changed.
                shares = self._preempt(shares, error)
                continue
            except Exception as error:
                self._blame(shares, error)
            except BaseException:
                self.scheduler.requeue([share.job for share in shares])
                raise
            break
        self.usage = self._cache.usage
        if self.usage.evictable_pages >= self._trim_at:
            self._cache.evict_unreachable()
            self.usage = self._cache.usage
            self._trim_at = self.usage.evictable_pages + _TRIM_PAGES

    def updates(self) -> list[Update]:
        updates = []
        for job in self.news:
            request = job.request
            updates.append(Update(request, request.tokens[job.reported :], request.finish_reason))
            job.reported = len(request.tokens)
        self.news = {}
        return updates

    def _run(self, shares: list[Share]) -> Tensor:
        tokens: dict[int, list[int]] = {}
        wanted: list[int] = []
        drafts, end = {}, 0
        for job, own, draft_count, samples in shares:
            assert job.sequence is not None
            tokens[job.sequence], end = own, end + len(own)
            if draft_count:
                drafts[job.sequence] = draft_count
            if samples:
                wanted += range(end - draft_count - 1, end)
        rotaries = self._runner.rotaries
        with (
            self._cache.step(tokens, drafts=drafts) as batch,
            rotaries.apart(_rope_lengths(shares)) if rotaries else nullcontext(),
        ):
            return self._runner.logits(batch, wanted)

    def _accept(self, shares: list[Share], logits: Tensor) -> None:
        plain = any(samples and job.sampler and job.sampler.is_plain for job, _, _, samples in shares)
        best = best_tokens(logits) if plain else None
        totals, restart = self.totals, self._runner.rotaries.restart
        rejected, row = {}, 0
        for job, tokens, drafts, samples in shares:
            job.cached += len(tokens) - drafts
            if job.cached >= job.alone_until:
                job.failed_alone = False
            if not samples:
                if job.sequence is not None and job.cached == len(job.tokens):
                    job.exported = self._cache.export(job.sequence)
                    self._finish(job, "length")
                continue
            kept = self._extend(job, tokens[len(tokens) - drafts :], logits, row, best)
            row += drafts + 1
            if drafts:
                totals.update(drafted_tokens=drafts, accepted_tokens=kept)
                job.cached += kept
            if job.sequence is None:
                continue
            if restart is not None and job.rotated_for <= restart < len(job.tokens):
                job.rotated_for = len(job.tokens)
                self.scheduler.requeue([job])
            elif drafts:
                rejected[job.sequence] = drafts - kept
        if rejected:
            self._cache.rollback(rejected)
        totals["steps"] += 1

    def _extend(self, job: Job, drafts: list[int], logits: Tensor, row: int, best: list[int] | None) -> int:
        """Chooses tokens for as long as they are the drafts. Returns how many drafts were right."""
        self.news[job] = None
        for kept, draft in enumerate([*drafts, None]):
            try:
                reason = job.advance(logits, row + kept, None if best is None else best[row + kept])
            except Exception as error:  # Its own processors have failed, which is no matter for the others.
                self._finish(job, "error", error)
                break
            self.totals["generated_tokens"] += 1
            if reason is not None:
                self._finish(job, reason)
            if reason is not None or job.tokens[-1] != draft:
                break
        return kept

    def _preempt(self, shares: list[Share], error: Exception) -> list[Share]:
        """Returns the shares that may try again."""
        victim = self.scheduler.running[-1]
        if len(self.scheduler.running) == 1:  # Only sequences that are not the engine's can be in its way.
            self._finish(victim, "error", error)
        else:
            self.totals["preemptions"] += 1
            self.scheduler.requeue([victim])
        return [share for share in shares if share.job is not victim]

    def _blame(self, shares: list[Share], error: Exception) -> None:
        """Each job of a failed step is recomputed alone. One that fails twice by itself is the cause."""
        self.totals["failed_steps"] += 1
        for job, tokens, drafts, _ in shares:
            if len(shares) == 1 and job.failed_alone and job.sequence is not None:
                self._finish(job, "error", error)
            job.alone_until = max(job.alone_until, min(job.cached + len(tokens) - drafts, len(job.tokens)))
            job.failed_alone = len(shares) == 1
            if job.failed_alone:
                job.lookup = None  # A draft may be at fault, and is no part of the request.
        self.scheduler.requeue([share.job for share in shares])

    def _finish(self, job: Job, reason: FinishReason, error: Exception | None = None) -> None:
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # They would keep a step's tensors alive.
        if job.sequence is None:
            self.scheduler.waiting.remove(job)
        self.news[job] = None
        job.request.error, job.request.finish_reason = error, reason
        del self.jobs[job.request]
        self.scheduler.release(job)


def _rope_lengths(shares: list[Share]) -> list[int]:
    return [
        max(length, job.rotated_for)
        for job, tokens, _, _ in shares
        for length in range(job.cached + 1, job.cached + len(tokens) + 1)
    ]
