"""Which requests hold a place in the cache, and which of their tokens run in the next step.

Requests start in the order of their arrival. When pages run out, the youngest gives up its own and waits
again, so the oldest always gets on.
"""

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

from hybridattn.cache import HybridCache
from hybridattn.engine.job import Job
from hybridattn.engine.rotary import Rotaries


class Share(NamedTuple):
    """One job's part in a step."""

    job: Job
    tokens: list[int]  # those that the cache lacks, or the first of them; then the drafts
    drafts: int
    samples: bool  # whether it reaches the job's last token


class Scheduler:
    def __init__(
        self,
        cache: HybridCache,
        rotaries: Rotaries,
        max_sequences: int,
        step_tokens: int,
        totals: Counter[str],
    ) -> None:
        self._cache, self._rotaries, self._totals = cache, rotaries, totals
        self._max_sequences, self._step_tokens = max_sequences, step_tokens
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def plan(self) -> list[Share]:
        """Decoding requests always take part. Prompts fill what is left of `step_tokens`."""
        shares, prefilling, room = [], [], self._step_tokens
        for job in self.running:
            if job.cached < job.alone_until:
                return [self._share(job, self._step_tokens)]
            if job.cached + 1 < len(job.tokens):
                prefilling.append(job)
            else:
                shares.append(self._share(job, self._step_tokens))
                room -= len(shares[-1].tokens)
        room = max(room, min(self._cache.page_size, self._step_tokens))  # Decoding starves no prompt.
        for job in prefilling:
            if room > 0:
                shares.append(self._share(job, room))
                room -= len(shares[-1].tokens)
        while room > 0 and self.waiting and self._may_start(self.waiting[0], prefilling):
            job = self._start()
            if job.cached < job.alone_until:
                return [self._share(job, self._step_tokens)]
            prefilling.append(job)
            shares.append(self._share(job, room))
            room -= len(shares[-1].tokens)
        return shares

    def release(self, job: Job) -> None:
        """Frees all that the job holds in the cache. Its full pages stay reusable."""
        sequence, job.sequence = job.sequence, None
        if job in self.running:
            self.running.remove(job)
        if sequence is not None:
            self._cache.free(sequence)

    def requeue(self, jobs: list[Job]) -> None:
        """The jobs start again before any other, from whatever the cache still has of their tokens."""
        for job in [job for job in reversed(self.running) if job in jobs]:
            self.waiting.appendleft(job)
            self.release(job)

    def _share(self, job: Job, room: int) -> Share:
        tokens, length = job.tokens[job.cached : job.cached + room], len(job.tokens)
        if job.cached + room < length or job.sampler is None:
            return Share(job, tokens, 0, False)
        if job.lookup is None:
            return Share(job, tokens, 0, True)
        restart = self._rotaries.restart
        end = job.max_length - 1 if restart is None or length > restart else min(job.max_length - 1, restart)
        drafts = job.lookup.guess(job.tokens, end - length)
        return Share(job, tokens + drafts, len(drafts), True)

    def _may_start(self, job: Job, prefilling: list[Job]) -> bool:
        if not self.running:
            return True
        if len(self.running) >= self._max_sequences or any(
            self._is_about_to_cache(x, job) for x in prefilling
        ):
            return False
        usage, page_size = self._cache.usage, self._cache.page_size
        # Starting a prompt that cannot finish would only throw its work away.
        promised = sum(len(x.tokens) // page_size + 1 - -(-x.cached // page_size) for x in self.running)
        needed = len(job.tokens) // page_size + 1 - self._cache.held_prefix(job.tokens, self._space(job))
        return promised + needed <= usage.free_pages + usage.evictable_pages

    def _is_about_to_cache(self, earlier: Job, job: Job) -> bool:
        """Whether `job` does better to wait, because the next page of `earlier` is one of its own."""
        page_size = self._cache.page_size
        end = (earlier.cached // page_size + 1) * page_size
        same = end < len(job.tokens) and earlier.tokens[:end] == job.tokens[:end]
        return same and self._space(earlier) == self._space(job)

    def _space(self, job: Job) -> Hashable:
        return self._rotaries.namespace(job.namespace, job.rotated_for)

    def _start(self) -> Job:
        job = self.waiting[0]
        job.sequence = self._cache.add(job.tokens, namespace=self._space(job))
        job.cached = self._cache.length(job.sequence)
        self.running.append(self.waiting.popleft())
        if not job.started:
            job.started, job.request.reused = True, job.cached
            self._totals.update(prompt_tokens=len(job.tokens), reused_tokens=job.cached)
        return job
