"""LongRoPE and dynamic RoPE, which choose their frequencies by the largest position that they are given.

`generate` gives them the whole prompt at once, and then one token at a time. So a token's frequencies follow
from the larger of its own position and its prompt's length, whatever else a step holds.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridattn.hf.source import names_in

_ORIGINAL = "original_max_position_embeddings"


class _Rule(NamedTuple):
    threshold: int  # Up to this length, the frequencies are the original ones.
    grows: bool  # Past it, each length has its own (dynamic), or all have the same (LongRoPE).

    def scaled_for(self, length: int) -> int:
        """The least length that has the frequencies of `length`."""
        if length <= self.threshold:
            return 1
        return length if self.grows else self.threshold + 1


def _rules(module: Any) -> dict[str | None, _Rule]:
    """By layer type, or under None for all layers."""
    kinds = vars(module).get("rope_type")
    rules = {}
    for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
        if kind == "longrope":
            parameters = module.config.rope_parameters
            own = parameters if layer_type is None else parameters[layer_type]
            rules[layer_type] = _Rule(own[_ORIGINAL], False)
        elif isinstance(kind, str) and "dynamic" in kind:
            rules[layer_type] = _Rule(module.original_max_seq_len, True)
    return rules


class Rotaries:
    """A model's rotary embeddings that depend on the length.

    Attributes:
        restart: a length past which the model's `generate` drops its cache and starts again, like Phi-3's.
    """

    def __init__(self, model: Any, stack: nn.Module) -> None:
        self._modules = {module: rules for module in stack.modules() if (rules := _rules(module))}
        self._rules = [rule for rules in self._modules.values() for rule in rules.values()]
        self.are_unbounded = any(rule.grows for rule in self._rules)
        restarts = _ORIGINAL in names_in(type(model).prepare_inputs_for_generation)
        self.restart: int | None = getattr(model.config, _ORIGINAL, None) if restarts and self else None

    def __bool__(self) -> bool:
        return bool(self._rules)

    def namespace(self, requested: Hashable, prompt_length: int) -> Hashable:
        """A prompt's namespace in the cache. Prompts share rows only if they are rotated alike."""
        return requested, *(rule.scaled_for(prompt_length) for rule in self._rules)

    @contextmanager
    def apart(self, lengths: Sequence[int]) -> Iterator[None]:
        """Within it, packed token `t` is rotated as in a sequence of `lengths[t]` tokens."""
        with ExitStack() as hooks:
            for module, rules in self._modules.items():
                rotate = partial(_rotate_apart, rules, lengths)
                hooks.enter_context(module.register_forward_hook(rotate, with_kwargs=True))
            yield


def _rotate_apart(
    rules: dict[str | None, _Rule], lengths: Sequence[int], module: Any, args: Any, kwargs: Any, _: Any
) -> Any:
    call = dict(zip(("x", "position_ids", "layer_type"), args)) | kwargs
    rule, positions = rules.get(call.get("layer_type")), call.pop("position_ids")
    if rule is None:
        return None
    tables, first = partial(module.forward, **call), torch.zeros_like(positions[..., :1])
    parts, start = [], 0
    for length, run in groupby(map(rule.scaled_for, lengths)):
        end = start + len(list(run))
        tables(position_ids=first)  # A short call makes dynamic RoPE forget the longest that it has seen.
        parts.append(tables(position_ids=torch.cat([positions[..., start:end], first + length - 1], -1)))
        start = end
    tables(position_ids=first)
    return _joined(parts) if isinstance(parts[0], Tensor) else tuple(map(_joined, zip(*parts)))


def _joined(tables: Sequence[Tensor]) -> Tensor:
    """Each table's last position only stated the length."""
    return torch.cat([table[..., :-1, :] for table in tables], -2)
