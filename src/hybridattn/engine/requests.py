"""What callers of the engine see: requests, their progress, and the errors that refuse them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

FinishReason = Literal["stop", "length", "cancelled", "error"]


class RequestError(ValueError):
    """A request was refused, and nothing was queued. `option` names what is wrong with it."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class PromptTooLongError(RequestError):
    """The prompt leaves no room for an answer."""


class Logprobs(NamedTuple):
    """One new token under the model's own distribution, before any logits processor."""

    chosen: float
    top: list[tuple[int, float]]  # the likeliest ids, best first


@dataclass(eq=False)
class Request:
    """One prompt and its answer so far. Only the engine changes it."""

    prompt: list[int] = field(repr=False)
    tokens: list[int] = field(default_factory=list)  # the new ids; an end-of-sequence id is the last
    reused: int = 0  # prompt tokens that were found in the cache
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    logprobs: list[Logprobs] = field(default_factory=list, repr=False)  # with `logprobs=k`
    logits: list[Tensor] = field(default_factory=list, repr=False)  # float32 [V], with `output_logits=True`


class Update(NamedTuple):
    """What a step did for one request. Exactly one of a request's updates has a `finish_reason`."""

    request: Request
    tokens: list[int]
    finish_reason: FinishReason | None


class Stats(NamedTuple):
    """The engine after its latest step. From `prompt_tokens` on, the figures are running totals."""

    waiting: int
    running: int
    held_pages: int
    evictable_pages: int
    free_pages: int
    checkpoints: int
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    failed_steps: int = 0
    steps: int = 0
