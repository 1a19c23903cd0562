"""Replays a decoder layer's decode step, which launches the same kernels for every token.

A step is recorded once for each batch size, and then serves every cache. It is replayed only while the layer
runs nothing but transformers' code, LoRA and ours, and while no module, hook or setting in it has changed.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations import moe, sdpa_attention

from hybridattn.hf.allowed import PLAIN_TENSORS, StockFunctions
from hybridattn.hf.batch.step import Step
from hybridattn.hf.blocks.adapter import is_plain_lora, settings_of
from hybridattn.hf.decoding import Decoding
from hybridattn.hf.patches import is_bypassable
from hybridattn.hf.snapshot import Snapshot, parts_tables
from hybridattn.hf.source import family_of, is_stock_code
from hybridattn.ops.common.modes import is_watched
from hybridattn.ops.common.tape import NotReplayableError, Tape, record

_MOST_TOKENS = 64  # of a step
_KEPT_TOKENS = 128  # of all a layer's tapes together, which keep their intermediate results
# A snapshot or a recording takes as long as a few steps. So many steps lie between two, in case none lasts.
_PAUSE = 8
_UNKNOWN: Any = object()
_KNOWN_CLASSES = (nn.Linear, nn.Conv1d, nn.SiLU, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict)


def may_replay(tokens: int) -> bool:
    """Whether a step of so many tokens could be replayed under PyTorch's present modes."""
    if is_watched() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return 0 < tokens <= _MOST_TOKENS


def _is_stock(module: nn.Module) -> bool:
    """Anyone else's code might depend on things that neither a snapshot nor a tape shows."""
    forward = type(module).forward
    if type(module) in _KNOWN_CLASSES:
        known = getattr(forward, "__globals__", {}).get("__name__", "").startswith("torch.nn.modules.")
    elif is_plain_lora(module):
        known = True
    else:
        known = is_stock_code(forward) and (
            family_of(forward) is None or not StockFunctions(forward).obstacle()
        )
    readable = all(isinstance(table, dict) for table in parts_tables(module))
    return known and readable and is_bypassable(module) and "_hf_hook" not in vars(module)


def _lookup_tables(children: list[nn.Module]) -> list[Any]:
    """The dicts and lists in which these modules' code looks things up, other than their attributes."""
    files = [sys.modules[inspect.unwrap(x).__module__] for x in {type(x).forward for x in children}]
    configs = [vars(x)["config"] for x in children if "config" in vars(x)]
    found = [x for file in files for x in vars(file).values() if isinstance(x, AttentionInterface)]
    interfaces = [moe.ALL_EXPERTS_FUNCTIONS, *found]
    mappings = [table for x in interfaces for table in (x._global_mapping, x._local_mapping)]
    adapters = [table for x in filter(is_plain_lora, children) for table in settings_of(x)]
    return [*mappings, *adapters, *map(vars, (F, sdpa_attention, *files, *configs))]


class _Recordings:
    """The tapes of a layer as it is now."""

    def __init__(self, layer: nn.Module, may_record: bool) -> None:
        _, *children = layer.modules()
        stock = may_record and all(map(_is_stock, children))
        self.weights: tuple[Tensor, ...] = (*layer.parameters(), *layer.buffers()) if stock else ()
        self.are_possible = stock and all(type(weight) in PLAIN_TENSORS for weight in self.weights)
        tables = _lookup_tables(children) if stock else []
        self.snapshot = Snapshot(children, [layer._modules, *tables], self.weights)
        # By kind of step, whose first item is its number of tokens. None if it cannot be replayed.
        self.tapes: dict[Any, Tape | None] = {}
        self.seen: deque[Hashable] = deque(maxlen=4)  # Only a kind that returns is worth recording.
        self.next_recording = 0

    def add(self, kind: Any, tape: Tape | None) -> None:
        """Drops the oldest tapes to make room. Other threads go on reading the dict that they have."""
        tapes = [*self.tapes.items(), (kind, tape)]
        while sum(known[0] for known, _ in tapes) > _KEPT_TOKENS:
            del tapes[0]
        self.tapes = dict(tapes)


class Replays:
    """One decoder layer's recorded steps. A copy of it starts empty."""

    def __init__(self) -> None:
        self._recordings: _Recordings | None = None
        self._steps = self._next_snapshot = 0

    def __reduce__(self) -> Any:
        return Replays, ()

    def current(self, layer: nn.Module, mixer: nn.Module, patch: Any) -> _Recordings | None:
        """Starts a step. Returns None if the layer, whose mixer has this patch, must run call by call."""
        self._steps += 1
        known = self._recordings
        if known is None or not known.snapshot.is_current():
            self._recordings = None
            if self._steps < self._next_snapshot:
                return None
            self._next_snapshot = self._steps + _PAUSE
            known = self._recordings = _Recordings(layer, patch.may_replay(mixer))
        return known if known.are_possible else None

    def run(
        self, known: _Recordings, x: Tensor, decoding: Decoding, step: Step, run: Callable[[], Tensor]
    ) -> Tensor:
        """Does what `run` does to `x` and to the cache. A replay only joins `step.queue`."""
        kind = step.batch * step.tokens, step.batch, x.dtype, decoding.kind, torch.is_inference_mode_enabled()
        tape = known.tapes.get(kind, _UNKNOWN)
        if type(tape) is Tape:
            given = *decoding.tensors, x, (out := x.new_empty(x.shape)), *known.weights
            torch._C._increment_version(decoding.written)  # First, so that an interrupt cannot hide a write.
            if tape.lock.acquire(blocking=False):  # If another thread has it, this one goes call by call.
                if step.queue.add(tape, given):
                    decoding.finish()
                    return out
                tape = _UNKNOWN  # Some tensor has another layout now.
        step.queue.finish()
        if tape is not _UNKNOWN:
            return run()
        if kind not in known.seen or self._steps < known.next_recording:
            known.seen.append(kind)
            return run()
        known.next_recording = self._steps + _PAUSE
        out, events = record(run)
        try:
            tape = Tape(events, (*decoding.tensors, x, out, *known.weights), decoding.growing)
        except NotReplayableError:
            tape = None
        known.add(kind, tape if (out.shape, out.dtype) == (x.shape, x.dtype) else None)
        return out
