"""From OpenAI's sampling options to the engine's, which are those of transformers' `generate`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.engine import Engine
from hybridattn.engine.options import flattened
from hybridattn.server.protocol import Body

_COLDEST = 1e-5  # Below this temperature sampling is greedy anyway, and dividing by it may overflow.


class Penalties(NamedTuple):
    """A logits processor for OpenAI's penalties. They count the answer's tokens, and not the prompt's."""

    prompt_length: int
    presence: float
    frequency: float

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        seen, counts = torch.unique(ids[0, self.prompt_length :], return_counts=True)
        return scores.index_add(1, seen, (self.presence + self.frequency * counts[None]).to(scores), alpha=-1)


class Sampling:
    def __init__(self, engine: Engine, tokenizer: Any) -> None:
        self._config, self._max_length = engine.model.generation_config, engine.max_length
        # Some checkpoints, Qwen3.5's among them, name the end of a turn in the tokenizer alone.
        self._ends = frozenset(flattened([self._config.eos_token_id, tokenizer.eos_token_id]))
        added = tokenizer.added_tokens_decoder.items()
        self._special_ids = {token.content: index for index, token in added if token.special}

    def ends(self, body: Body) -> frozenset[int]:
        """The tokens that end an answer. A special token leaves no text in which to find a stop string."""
        named = frozenset(self._special_ids[stop] for stop in body.stops if stop in self._special_ids)
        return named if body.ignore_eos else named | self._ends

    def options(self, body: Body, prompt_length: int, index: int) -> dict[str, Any]:
        """For the request's answer number `index`. None leaves an option to the model's generation config."""
        options: dict[str, Any] = {
            "max_new_tokens": body.most_tokens or self._max_length,
            "eos_token_id": sorted(self.ends(body)),
            "seed": None if body.seed is None else body.seed + index % body.n,
            "namespace": (body.cache_salt, body.prompt_cache_key),
            "logprobs": body.likeliest,
            "top_p": body.top_p,
            "min_p": body.min_p,
            # `generate` would keep 50 tokens where nobody asked for a limit.
            "top_k": (self._config.top_k or 0) if body.top_k is None else max(body.top_k, 0),
            "repetition_penalty": body.repetition_penalty,
            "sequence_bias": {(int(token),): float(bias) for token, bias in body.logit_bias.items()} or None,
        }
        if body.temperature is not None and body.temperature < _COLDEST:
            options["do_sample"] = False
        elif any(value is not None for value in (body.temperature, body.top_p, body.top_k, body.min_p)):
            options |= {"do_sample": True, "temperature": body.temperature}
        if body.presence_penalty or body.frequency_penalty:
            options["logits_processor"] = [
                Penalties(prompt_length, body.presence_penalty, body.frequency_penalty)
            ]
        return options
