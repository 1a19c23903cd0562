"""What one forward pass knows about its batch. It is worked out once, and reaches the layers as a keyword."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.hf.allowed import STEP
from hybridattn.hf.batch import masks
from hybridattn.hf.batch.masks import Visibility
from hybridattn.hf.batch.packing import stated_bounds
from hybridattn.hf.batch.queue import Queue


class Step:
    # Cached and new tokens together. None unless attention is plainly causal, so that masks must be read.
    keys: int | None = None
    real: Tensor | None = None  # bool [B,keys], or None without padding
    left_padded = False  # all padding comes before the real tokens
    unbroken = False  # no padding lies between real tokens
    mask_skipped = False  # the layers' attention_mask is a stand-in
    window: int | None = None  # of the sliding-window masks that were skipped
    windows_by_type = False  # only sliding layers have that window
    dense_below = 0  # every indexer selects all visible keys before this position
    served: Any = None  # the `ServedCache`, if the batch is a step of a `HybridCache`

    def __init__(self, batch: int, tokens: int, bounds: list[int] | None = None) -> None:
        self.batch, self.tokens = batch, tokens
        self.bounds = bounds  # of packed samples, counted through the whole batch
        self.queue = Queue()
        self.matrices: dict[int, Tensor] = {}  # derived ones that a replay has just checked, by module id
        self._found: dict[Any, Any] = {}

    def find_padding(self, mask: Tensor) -> None:
        """Reads a 2-D attention mask over the cached and the new tokens."""
        if torch.compiler.is_compiling():
            self.real = mask.bool()
        elif not mask.all():
            self.real = mask.bool()
            changes = self.real.char().diff(dim=1)
            self.left_padded = bool((changes >= 0).all())
            self.unbroken = self.left_padded or not ((changes > 0) & (changes.cummin(1).values < 0)).any()

    def ready_masks(self, layer_types: list[str], device: torch.device) -> dict[str, Tensor]:
        """Masks by layer type: stand-ins, and for layers that index or compress, the count of real tokens."""
        assert self.keys is not None
        plain = dict.fromkeys((masks.FULL, masks.SLIDING), stand_in_mask(self.batch, self.tokens, device))
        counted = [x for x in layer_types if x not in plain]
        if not counted:
            return plain
        if self.real is None:
            counts = torch.arange(self.keys + 1, device=device).repeat(self.batch, 1)
        else:
            counts = F.pad(self.real.to(device).cumsum(1), (1, 0))
        return plain | dict.fromkeys([masks.COUNTS, *counted], counts)

    def spans(self) -> list[tuple[int, int, int]]:
        """Each packed sample's batch row, first token and end."""
        assert self.bounds is not None
        pairs = [(*divmod(start, self.tokens), end - start) for start, end in pairwise(self.bounds)]
        return [(row, start, start + length) for row, start, length in pairs]

    def positions(self, device: torch.device) -> Tensor:
        """[B,T] positions that restart with each packed sample."""
        ranges = [torch.arange(end - start, device=device) for _, start, end in self.spans()]
        return torch.cat(ranges).view(self.batch, self.tokens)

    def cu_seqlens(self, device: torch.device) -> Tensor:
        return self._packed(device).layout["cu_seqlens"]

    def window_of(self, layer_type: str | None) -> int | None:
        """The window of the mask that was skipped for a layer of this type."""
        return self.window if not self.windows_by_type or layer_type == masks.SLIDING else None

    def visibility(self, device: torch.device, keys: int, window: int | None = None) -> Visibility | None:
        """Causal attention over the last `keys` tokens, or None if the ops cannot express it."""
        if self.bounds is not None:
            return self._packed(device).within(window)
        if self.real is None:
            return masks.CAUSAL.within(window)
        if window is not None and not self.unbroken:
            return None  # A window counts the padding too.
        if torch.compiler.is_compiling():  # Using the length as a dict key would compile it in.
            return self._padded(device, keys)
        if (device, keys) not in self._found:
            self._found[device, keys] = self._padded(device, keys)
        return self._found[device, keys].within(window)

    def _padded(self, device: torch.device, keys: int) -> Visibility:
        assert self.real is not None
        real = self.real[:, -keys:].to(device)
        return masks.from_padding(real, self.tokens, left_only=self.left_padded, unbroken=self.unbroken)

    def _packed(self, device: torch.device) -> Visibility:
        assert self.bounds is not None
        if device not in self._found:
            bounds = torch.tensor(self.bounds, device=device)
            longest = max(end - start for start, end in pairwise(self.bounds))
            self._found[device] = Visibility(
                {"cu_seqlens": bounds, "cu_seqlens_k": bounds}, longest, packed=True
            )
        return self._found[device]

    def read(self, mask: Any, keys: int, window: int | None) -> Visibility | None:
        """Reads a 4-D mask once for all the layers that are given it."""
        if torch.compiler.is_compiling():
            return masks.from_mask(mask, self.batch, self.tokens, keys, window)
        known, visibility = self._found.get((keys, window), (None, None))
        if known is not mask:
            visibility = masks.from_mask(mask, self.batch, self.tokens, keys, window)
            self._found[keys, window] = mask, visibility
        return visibility

    def skipped_mask(
        self, query: Tensor, keys: int, window: int | None, implementation: str
    ) -> Tensor | None:
        """The mask that transformers would have made, for a layer that runs stock attention after all."""
        device = query.device
        real = None if self.real is None else self.real[:, -keys:].to(device)
        if "flash" in implementation:
            return real
        plain = real is None and self.bounds is None and (window is None or keys <= window)
        if plain and implementation == "sdpa" and (self.tokens == 1 or self.tokens == keys):
            return None
        key = torch.arange(keys, device=device)
        distance = key[keys - self.tokens :, None] - key
        seen = (distance >= 0 if window is None else (distance >= 0) & (distance < window))[None]
        if real is not None:
            seen = seen & real[:, None]
        if self.bounds is not None:
            seen = seen & (distance <= self.positions(device)[..., None])
        seen = seen[:, None].expand(self.batch, -1, -1, -1)
        if implementation == "sdpa":
            return seen
        return torch.where(seen, query.new_zeros(()), torch.finfo(query.dtype).min)


def stand_in_mask(batch: int, tokens: int, device: torch.device) -> Tensor:
    """transformers passes a 4-D mask on untouched. With no columns, it cannot be used by mistake."""
    return torch.empty((batch, 1, tokens, 0), dtype=torch.bool, device=device)


def step_of(keywords: dict[str, Any], batch: int, tokens: int) -> Step:
    """The model's step, or for a layer that was called on its own, what its keywords say."""
    step = keywords.get(STEP)
    if step is not None and step.batch == batch and step.tokens == tokens:
        return step
    return Step(batch, tokens, stated_bounds(keywords, batch, tokens))
