"""From logits to one request's next token, by transformers' own processors and the request's own seed."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from hybridattn.engine.options import flattened
from hybridattn.engine.requests import Logprobs, RequestError

Processor = Callable[[Tensor, Tensor], Tensor]

# These look at scores and never at ids, so they may skip the ids that are already ruled out.
_BLIND = (
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
)
_TINY = 1e-30


def best_tokens(logits: Tensor) -> list[int]:
    """The argmax of each row of [N,V]. On a CPU, only NumPy's is vectorised."""
    if not logits.is_cpu:
        return logits.argmax(1).tolist()
    if logits.itemsize == 2:
        # Positive floats are ordered like their bits, which saves a float32 copy of a batch's logits.
        bits = logits.view(torch.int16).numpy()
        best = bits.argmax(1)
        if (bits[np.arange(len(best)), best] > 0).all():
            return best.tolist()
    return logits.float().numpy().argmax(1).tolist()


def logprobs_of(logits: Tensor, token: int, count: int) -> Logprobs:
    scores = logits.log_softmax(0)
    values, ids = scores.topk(min(count, len(scores)))
    return Logprobs(float(scores[token]), list(zip(ids.tolist(), values.tolist())))


class Sampler:
    """Chooses one request's tokens, and says when they end.

    Attributes:
        is_plain: the choice is the argmax of the logits as they are.
    """

    def __init__(
        self,
        model: Any,
        config: Any,
        prompt: list[int],
        *,
        device: torch.device,
        seed: int | None,
        processors: Iterable[Processor],
        criteria: Iterable[Processor],
        tokenizer: Any,
    ) -> None:
        self._device, self._samples = device, config.do_sample
        self.ends = frozenset(flattened(config.eos_token_id))
        config._eos_token_tensor = torch.tensor(sorted(self.ends), device=device) if self.ends else None
        self._ids = torch.tensor([prompt], device=device)  # the first `_known` are filled in
        self._known = len(prompt)
        self.criteria = list(criteria)
        if config.stop_strings is not None and tokenizer is None:
            raise RequestError("stop_strings needs the model's tokenizer; pass tokenizer=", "stop_strings")
        try:
            own = transformers.LogitsProcessorList(processors)
            steps = model._get_logits_processor(config, len(prompt), self._ids, None, own, device)
            if config.stop_strings is not None:
                self.criteria.append(transformers.StopStringCriteria(tokenizer, config.stop_strings))
        except (TypeError, ValueError) as error:
            raise RequestError(str(error)) from error
        if config.max_time is not None:
            self.criteria.append(transformers.MaxTimeCriteria(config.max_time))
        self._first, self._on_survivors = _split_at_cut(list(steps))
        self.is_plain = not (steps or self._samples)
        if self._samples:
            # Without a seed, `torch.manual_seed` decides, as it does for `generate`.
            drawn = int(torch.randint(2**62, ()) if seed is None else seed)
            self._random = random.Random(drawn % 2**64)

    def choose(self, logits: Tensor, tokens: list[int]) -> int:
        """The token that follows `tokens`, given its float32 logits [V]."""
        ids, scores = self._as_tensor(tokens), logits[None].clone()
        for process in self._first:
            scores = process(ids, scores)
        if not self._samples:
            return best_tokens(scores)[0]
        survivors = None
        if self._on_survivors is not None:
            survivors, steps = _survivors(scores[0], self._on_survivors)
            scores = scores[:, survivors]
            for process in steps:
                scores = process(ids, scores)
        choice = self._draw(scores[0])
        return choice if survivors is None else int(survivors[choice])

    def meets_criteria(self, logits: Tensor, tokens: list[int]) -> bool:
        ids = self._as_tensor(tokens)
        return any(bool(criterion(ids, logits[None])) for criterion in self.criteria)

    def _draw(self, scores: Tensor) -> int:
        """One uniform number a token, so neither the device nor the batch nor drafts change the draws."""
        totals = scores.softmax(0).cpu().numpy().cumsum(dtype=np.float64)
        if not (len(totals) and totals[-1] > 0):
            raise FloatingPointError("no token can be sampled: the scores hold NaN, or rule out every token")
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))

    def _as_tensor(self, tokens: list[int]) -> Tensor:
        """`tokens` only ever grows, so just its new end is converted."""
        length, known = len(tokens), self._known
        if length > self._ids.shape[1]:
            self._ids = torch.cat([self._ids, self._ids.new_empty(1, length)], 1)
        if length > known:
            self._ids[0, known:length] = torch.tensor(tokens[known:], device=self._device)
            self._known = length
        return self._ids[:, :length]


def _split_at_cut(steps: list[Processor]) -> tuple[list[Processor], list[Processor] | None]:
    """Those that need all the ids, and those that need only the ids that can still be sampled.

    Top-p sorts what it is given, and sorting a vocabulary takes as long as a small model's step.
    """
    for place, step in enumerate(steps):
        cuts = type(step) in (transformers.TopKLogitsWarper, transformers.TopPLogitsWarper)
        if cuts and all(type(x) in _BLIND for x in steps[place + 1 :]):
            first = place + (type(step) is transformers.TopKLogitsWarper)
            return steps[:first], steps[first:]
    return steps, None


def _survivors(scores: Tensor, steps: list[Any]) -> tuple[Tensor, list[Processor]]:
    """The ids that `steps` may leave of `scores` [V], and the steps that do the same to those ids alone."""
    if not steps or type(steps[0]) is not transformers.TopPLogitsWarper:
        return (scores != -torch.inf).nonzero()[:, 0], steps
    top_p, shares = steps[0].top_p, scores.softmax(0)
    # Ids below this share hold less than 1 - top_p together, so top-p drops them all.
    ids = (shares >= 0.5 * (1 - top_p) / len(shares)).nonzero()[:, 0]
    left = max(float(shares[ids].sum()), top_p, _TINY)
    return ids, [
        transformers.TopPLogitsWarper(top_p / left, min_tokens_to_keep=steps[0].min_tokens_to_keep),
        *steps[1:],
    ]
