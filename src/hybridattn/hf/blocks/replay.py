"""Replays a recurrent decoder layer's decode step, which launches the same kernels for every token.

Between two passes over its weights, Python runs on cold caches. Checking that nothing has changed takes a
quarter of the time that finding the same launches again would.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hybridattn.hf.allowed import PLAIN_TENSORS
from hybridattn.hf.patches import is_bypassable
from hybridattn.hf.source import is_stock_code
from hybridattn.mixers import StatePools
from hybridattn.mixers.modules import hook_tables
from hybridattn.ops.common import tape

_FORWARD = attrgetter("forward")


def _is_stock(module: nn.Module) -> bool:
    """Other modules might edit a kernel's result in place, which a recording would not show."""
    forward = type(module).forward
    if type(module) in (nn.Linear, nn.Conv1d, nn.SiLU):
        known = getattr(forward, "__globals__", {}).get("__name__", "").startswith("torch.nn.modules.")
    else:
        known = is_stock_code(forward)
    return known and is_bypassable(module) and "_hf_hook" not in vars(module)


class _Snapshot:
    """All in a layer's children that could change what they compute, except their weights' values."""

    def __init__(self, layer: nn.Module) -> None:
        _, *self._children = layer.modules()
        own = [(vars(x), x._modules, x._parameters, x._buffers) for x in self._children]
        tables = [layer._modules, *chain(*own)]
        # An offloader may put a mapping of its own in a table's place, which loads weights when it is read.
        self._tables: list[Any] = [table for table in tables if isinstance(table, dict)]
        self._hooks = list({id(table): table for x in self._children for table in hook_tables(x)}.values())
        readable = len(self._tables) == len(tables)
        self.weights = [*layer.parameters(), *layer.buffers()] if readable else []
        plain = readable and all(type(weight) in PLAIN_TENSORS for weight in self.weights)
        self.is_stock = plain and all(map(_is_stock, self._children))
        self._objects, self._facts = self._read_objects(), self._read_facts()

    def _read_objects(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _read_facts(self) -> tuple[Any, ...]:
        classes = list(map(type, self._children))
        addresses = list(map(Tensor.data_ptr, self.weights)) if self.is_stock else None
        return classes, list(map(_FORWARD, classes)), addresses, F.linear, any(self._hooks)

    def is_current(self) -> bool:
        objects = self._read_objects()
        same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return same and self._read_facts() == self._facts


class Replays(WeakIdKeyDictionary):
    """One layer's latest step on each pool of states. An entry goes when its pool does."""

    def __deepcopy__(self, memo: Any) -> "Replays":
        return Replays()

    def run(
        self,
        layer: nn.Module,
        x: Tensor,
        pools: StatePools,
        step: Callable[[], Tensor],
        count: Callable[[], None],
    ) -> Tensor:
        """Does what `step` does to `x` and `pools`. `count` is all else that it would do, to the cache."""
        histories, states, *indices, _ = pools
        given = [x, *[index for index in indices if index is not None]]
        shapes = [None if index is None else index.shape for index in indices]
        kind = (
            x.shape,
            x.dtype,
            shapes,
            histories.data_ptr(),
            states.data_ptr(),
            torch.is_inference_mode_enabled(),
        )
        known, snapshot, recorded = self.get(states) or (None, None, None)
        if known != kind:  # Only a step that repeats is worth recording.
            self[states] = kind, None, None
            return step()
        if snapshot is None or not snapshot.is_current():
            snapshot = _Snapshot(layer)
            out, launches = tape.record(step)
            closed = snapshot.is_stock and tape.is_closed(
                launches, given, [histories, states, *snapshot.weights], out
            )
            self[states] = kind, snapshot, tape.Tape(launches, given, out) if closed else None
            return out
        if recorded is None:
            return step()
        count()
        torch._C._increment_version((histories, states))
        return recorded.replay(given)
