"""`Engine`: requests in, tokens out."""

import math
import os
import warnings
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from transformers.utils.logging import tqdm

from hybridattn.cache import SavedSequence, SavedSequenceError
from hybridattn.cache.sequences import Tokens
from hybridattn.engine.identity import identity_of
from hybridattn.engine.job import Job
from hybridattn.engine.lookup import Lookup
from hybridattn.engine.loop import Loop
from hybridattn.engine.options import check_count, check_namespace, read_options, read_prompt
from hybridattn.engine.requests import Request, RequestError, Stats, Update
from hybridattn.engine.runner import Runner
from hybridattn.engine.sampling import Processor, Sampler
from hybridattn.engine.sizing import make_cache
from hybridattn.ops.common import checks

_PROGRESS_DELAY = 2.0  # seconds before a progress bar shows
_LONGEST_MATCH = 2  # as in transformers' prompt lookup


class Engine:
    """Generates for many requests at once with a transformers model, which it patches.

    `submit`, `cancel`, `busy` and `stats` may be used from any thread, and all else from one at a time.

    Args:
        max_sequences: how many requests run at once. The others wait.
        max_length: the most tokens of a prompt and its answer. Defaults to the model's context, or to what
            all the pages hold if that is less.
        pages, page_size, checkpoints, fp8: as for `HybridCache`. Sizes default from the free memory.
        step_tokens: how many tokens a step takes on. A longer prompt runs in chunks.
        max_drafts: the most tokens that prompt lookup guesses in a step.

    Raises:
        UnsupportedModelError: some part of the model would not run rightly. The message names it.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_sequences: int | None = None,
        max_length: int | None = None,
        pages: int | None = None,
        page_size: int | None = None,
        step_tokens: int = 1024,
        checkpoints: int | None = None,
        max_drafts: int = 10,
        fp8: bool = False,
    ) -> None:
        self.model, self._max_drafts = model, max_drafts
        self._runner = runner = Runner(model)
        self.cache, self.max_sequences = make_cache(
            runner.specs,
            runner.device,
            pages=pages,
            max_sequences=max_sequences,
            checkpoints=checkpoints,
            page_size=page_size,
            step_tokens=step_tokens,
            max_drafts=max_drafts,
            dtype=runner.dtype,
            fp8=fp8,
        )
        room = self.cache.usage.free_pages * self.cache.page_size
        if max_length is not None:
            checks.positive("max_length", max_length)
            if max_length > room:
                raise ValueError(f"max_length is {max_length}, but all the pages hold only {room} tokens")
        self.max_length: int = max_length or min(runner.context() or room, room)
        self._loop = Loop(runner, self.cache, self.max_sequences, step_tokens)

    def generate(
        self,
        prompts: Iterable[Tokens],
        *,
        seed: int | Sequence[int | None] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Request]:
        """Answers all prompts, and returns their finished requests in the same order.

        A request that fails has its `error` set, with a warning. If all fail, the first error is raised.

        Args:
            seed: one for each prompt, or one that each of them starts from.
            progress: show a bar once the batch has taken two seconds.
            options: those of `submit`.
        """
        prompts = list(prompts)
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise RequestError(f"there are {len(seeds)} seeds for {len(prompts)} prompts", "seed")
        jobs = [self._job(prompt, seed=own, **options) for prompt, own in zip(prompts, seeds)]
        requests = [job.request for job in jobs]
        shown = progress and len(jobs) > 1
        with (
            tqdm(total=len(jobs), unit="request", delay=_PROGRESS_DELAY, disable=not shown) as bar,
            closing(self._drive(jobs)) as steps,
        ):
            for finished in steps:
                if shown:
                    bar.update(finished)
        errors = [request.error for request in requests if request.error is not None]
        if errors and len(errors) == len(requests):
            raise errors[0]
        if errors:
            message = f"{len(errors)} of {len(requests)} requests failed; the first with {errors[0]!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return requests

    def stream(self, prompt: Tokens, **options: Any) -> Iterator[int]:
        """Yields one prompt's new ids as they come. Closing the iterator cancels the request."""
        return self._stream(self._job(prompt, **options))

    def submit(self, prompt: Tokens, **options: Any) -> Request:
        """Queues a request for `step`.

        Args:
            options: those of transformers' `generate`, over the model's `generation_config`, and these:
                `seed` for this request's sampling; `namespace`, any hashable value, within which prefixes
                are shared; `logprobs=k`, to keep each token's log-probability and the k likeliest.

        Raises:
            RequestError: the prompt or an option is wrong or unsupported.
        """
        job = self._job(prompt, **options)
        self._loop.arrivals.append(job)
        return job.request

    def cancel(self, request: Request) -> None:
        """Ends a request and frees its pages when the next step starts. A finished one is left alone."""
        if not isinstance(request, Request):
            raise TypeError(f"request must be one that submit returned, not a {type(request).__name__}")
        if request.finish_reason is None:
            self._loop.cancellations.append(request)

    def step(self) -> list[Update]:
        """Runs the model once, if there is work. Returns an update for each request that has news."""
        self._loop.advance()
        return self._loop.updates()

    @property
    def busy(self) -> bool:
        """Whether `step` has more to do or to tell."""
        loop = self._loop
        return bool(loop.arrivals or loop.jobs or loop.news)

    @property
    def stats(self) -> Stats:
        loop = self._loop
        waiting, usage = len(loop.arrivals) + len(loop.scheduler.waiting), loop.usage
        pages = usage.held_pages, usage.evictable_pages, usage.free_pages
        return Stats(waiting, len(loop.scheduler.running), *pages, usage.checkpoints, **loop.totals.copy())

    def export_sequence(
        self, tokens: Tokens, path: str | os.PathLike[str], *, namespace: Hashable = None
    ) -> int:
        """Writes what a prompt that starts with `tokens` can reuse to a safetensors file.

        That is their full pages, short of the last token. What the cache lacks of them is computed first.
        Returns how many tokens the file holds.
        """
        ids, page_size = (
            read_prompt(tokens, self._runner.vocabulary, self.max_length + 1),
            self.cache.page_size,
        )
        check_namespace(namespace)
        if len(ids) <= page_size:
            raise RequestError(
                f"only more than a page of {page_size} tokens can be exported, not {len(ids)}", "prompt"
            )
        ids = ids[: (len(ids) - 1) // page_size * page_size]
        job = Job(Request(ids), ids, len(ids), namespace, len(ids), sampler=None)
        for _ in self._drive([job]):
            pass
        if job.request.error is not None:
            raise job.request.error
        assert job.exported is not None
        job.exported.save(path, model=self._identity)
        return len(ids)

    def import_sequence(self, path: str | os.PathLike[str], *, namespace: Hashable = None) -> list[int]:
        """Puts an exported sequence among the reusable prefixes, and returns its tokens.

        Raises:
            SavedSequenceError: the file is damaged, or is from another model, dtype or `fp8`.
            CacheFullError: running requests leave no room for it.
        """
        check_namespace(namespace)
        saved = SavedSequence.load(path, model=self._identity)
        length, cache = len(saved.tokens), self.cache
        if length % cache.page_size:
            raise SavedSequenceError(
                f"{path} holds {length} tokens, which are not whole pages of {cache.page_size}; "
                "give both engines the same page_size"
            )
        cache.free(cache.restore(saved, namespace=self._runner.rotaries.namespace(namespace, length)))
        self._loop.usage = cache.usage
        return saved.tokens

    @cached_property
    def _identity(self) -> str:
        return identity_of(self._runner.stack)

    def _job(
        self,
        prompt: Tokens,
        *,
        seed: int | None = None,
        namespace: Hashable = None,
        logprobs: int | None = None,
        logits_processor: Iterable[Processor] | None = None,
        stopping_criteria: Iterable[Processor] | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> Job:
        runner = self._runner
        tokens = read_prompt(prompt, runner.vocabulary, self.max_length)
        config = read_options(runner.generator, options, len(tokens), runner.vocabulary)
        config.max_length = min(config.max_length, self.max_length)
        for name, count, least in ("seed", seed, -math.inf), ("logprobs", logprobs, 0):
            if count is not None:
                check_count(name, count, least)
        check_namespace(namespace)
        sampler = Sampler(
            runner.generator,
            config,
            tokens,
            device=runner.device,
            seed=seed,
            processors=logits_processor or (),
            criteria=stopping_criteria or (),
            tokenizer=tokenizer,
        )
        drafts = min(config.prompt_lookup_num_tokens or 0, self._max_drafts)
        return Job(
            Request(tokens),
            list(tokens),
            config.max_length,
            namespace,
            len(tokens),
            sampler,
            Lookup(drafts, config.max_matching_ngram_size or _LONGEST_MATCH) if drafts else None,
            logprobs,
            bool(config.output_logits),
        )

    def _drive(self, jobs: list[Job]) -> Generator[int, None, None]:
        """Steps until `jobs` have finished, and yields how many do in each step.

        News of other requests stays for `step`. Leaving early cancels the jobs.
        """
        loop, unfinished = self._loop, set(jobs)
        loop.arrivals.extend(jobs)
        try:
            while unfinished:
                loop.advance()
                for job in unfinished.intersection(loop.news):
                    del loop.news[job]
                finished = [job for job in unfinished if job.request.finish_reason is not None]
                unfinished.difference_update(finished)
                yield len(finished)
        finally:
            loop.cancellations.extend(job.request for job in unfinished)
            loop.receive()
            for job in unfinished:
                loop.news.pop(job, None)

    def _stream(self, job: Job) -> Iterator[int]:
        request, sent = job.request, 0
        with closing(self._drive([job])) as steps:
            for _ in steps:
                while sent < len(request.tokens):
                    sent += 1
                    yield request.tokens[sent - 1]
        if request.error is not None:
            raise request.error
