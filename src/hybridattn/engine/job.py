"""The engine's own record of a request."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hybridattn.cache import SavedSequence
from hybridattn.engine.lookup import Lookup
from hybridattn.engine.requests import FinishReason, Request
from hybridattn.engine.sampling import Sampler, logprobs_of


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    tokens: list[int]  # the prompt and the answer so far
    max_length: int
    namespace: Hashable
    rotated_for: int  # the length that chooses the RoPE frequencies of all tokens before it
    sampler: Sampler | None  # None for an export, which ends when the cache holds all its tokens
    lookup: Lookup | None = None
    logprobs: int | None = None
    keeps_logits: bool = False

    sequence: int | None = None  # in the cache, while the job runs
    cached: int = 0  # how many tokens the cache holds
    started: bool = False
    reported: int = 0  # new tokens that an update has carried
    alone_until: int = 0  # It took part in a failed step, and runs alone until this many tokens are cached.
    failed_alone: bool = False
    exported: SavedSequence | None = None

    def advance(self, logits: Tensor, row: int, best: int | None) -> FinishReason | None:
        """Appends the token that follows from `logits[row]`, whose argmax is `best`."""
        request, sampler, tokens = self.request, self.sampler, self.tokens
        assert sampler is not None
        token = best if sampler.is_plain else None
        reads_logits = token is None or self.logprobs is not None or self.keeps_logits or sampler.criteria
        own: Any = logits[row].float() if reads_logits else None
        token = sampler.choose(own, tokens) if token is None else token
        if self.logprobs is not None:
            request.logprobs.append(logprobs_of(own, token, self.logprobs))
        if self.keeps_logits:
            request.logits.append(own.clone())
        tokens.append(token)
        request.tokens.append(token)
        if token in sampler.ends or (sampler.criteria and sampler.meets_criteria(own, tokens)):
            return "stop"
        return "length" if len(tokens) >= self.max_length else None
