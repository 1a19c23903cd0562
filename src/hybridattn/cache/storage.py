"""The cache's tensors: what each kind of layer asks for, and what it gets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridattn.backends.cpu.pages import prefer_huge_pages
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.common import checks
from hybridattn.ops.conv.api import causal_conv1d_update
from hybridattn.ops.kda.api import kda_update
from hybridattn.ops.rows.fp8 import fp8_row_bytes


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """What an MLA layer caches for each token.

    Attributes:
        index_dim: the width of an indexer key; 0 without an indexer.
        expanded_dim: the numbers that a token's per-head keys and values would take. It is only reported.
    """

    latent_dim: int
    rope_dim: int = 0
    index_dim: int = 0
    expanded_dim: int = 0


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """What a KDA layer caches for each sequence. Its convolution runs over q, k and v side by side."""

    heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4


class LatentStore(NamedTuple):
    """One MLA layer's pages."""

    spec: LatentSpec
    rows: Tensor  # [pages,page_size,R+P], or uint8 FP8 rows
    index_keys: Tensor | None  # [pages,page_size,index_dim]


class DeltaStore(NamedTuple):
    """One KDA layer's slots, and the inputs of each sequence's latest draft tokens."""

    spec: DeltaSpec
    states: Tensor  # [slots,H,K,V]
    histories: Tensor  # [slots,W-1,C], where C = H * (2 * K + V)
    draft_inputs: Tensor  # [sequences,max_drafts,C + H * (K + V)]: the convolution's input, then k and v
    draft_gates: Tensor  # [sequences,max_drafts,H * K + H]: g, then beta

    def record_drafts(self, slots: Tensor, x: Tensor, convolved: Tensor, g: Tensor, beta: Tensor) -> None:
        """Keeps what `replay_drafts` needs.

        Args:
            slots: the batch's `draft_slots`.
            x, convolved: [1,T,C], the convolution's input and output.
            g, beta: as given to `kda_update`, in float32.
        """
        keys_and_values = convolved[0, :, self.spec.heads * self.spec.key_dim :]
        write_cache(self.draft_inputs, (x[0], keys_and_values), slots)
        write_cache(self.draft_gates, (g[0].flatten(1), beta[0]), slots)

    def replay_drafts(self, drafts: Tensor, slots: Tensor, fresh: Tensor, cu_seqlens: Tensor) -> None:
        """Advances `slots` over recorded drafts. It needs no weights and no other layer."""
        heads, channels = self.spec.heads, self.histories.shape[2]
        keys = heads * self.spec.key_dim
        inputs, gates = (log.flatten(0, 1)[drafts][None] for log in (self.draft_inputs, self.draft_gates))
        x, k, v = inputs.tensor_split([channels, channels + keys], -1)
        k, v, g = (part.unflatten(-1, (heads, -1)) for part in (k, v, gates[..., :keys]))
        taps = x.new_zeros(channels, self.spec.conv_size)  # A history holds inputs, so any filter will do.
        causal_conv1d_update(x, taps, self.histories, slots, fresh=fresh, cu_seqlens=cu_seqlens)
        beta = gates[..., keys:]
        kda_update(k, k, v, g, beta, self.states, slots, fresh=fresh, cu_seqlens=cu_seqlens, qk_l2norm=True)


Spec = LatentSpec | DeltaSpec
Store = LatentStore | DeltaStore


class Footprint(NamedTuple):
    """Bytes over all layers."""

    per_token: int  # latent rows and indexer keys
    expanded_per_token: int  # the same with keys and values for each head, in the cache's dtype
    per_sequence: int  # recurrent and convolution state, and with `max_drafts` all that rollback needs
    per_checkpoint: int
    total: int  # everything allocated

    def __str__(self) -> str:
        return (
            f"{self.per_token:,} B a token (expanded: {self.expanded_per_token:,} B), "
            f"{self.per_sequence:,} B a sequence, {self.per_checkpoint:,} B a checkpoint, "
            f"{self.total:,} B in all"
        )


class Storage:
    """Every layer's tensors, and the copies that run across all layers.

    Layers never share an allocation: `torch.compile` would copy aliased tensors that are written in place.
    """

    # Inference tensors have no version counter, and could not be written outside inference mode.
    @torch.inference_mode(False)
    def __init__(
        self,
        specs: Iterable[Spec],
        *,
        pages: int,
        page_size: int,
        sequences: int,
        checkpoints: int,
        max_drafts: int,
        dtype: torch.dtype,
        fp8: bool,
        device: torch.device,
    ) -> None:
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be that of the model's activations, not {dtype}; FP8 is fp8=True")
        own_slots = 2 if max_drafts else 1
        self.first_checkpoint = own_slots * sequences

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=device)
            prefer_huge_pages((tensor,))
            return tensor.zero_()

        def paged(width: int, dtype: torch.dtype) -> Tensor:
            return zeros((pages, page_size, width), dtype)

        def wide(*shape: int) -> Tensor:
            return zeros(shape, torch.promote_types(dtype, torch.float32))

        def allocate(spec: Spec) -> Store:
            if isinstance(spec, LatentSpec):
                widths = spec.latent_dim, spec.rope_dim
                rows = paged(fp8_row_bytes(*widths), torch.uint8) if fp8 else paged(sum(widths), dtype)
                return LatentStore(spec, rows, paged(spec.index_dim, dtype) if spec.index_dim else None)
            if not isinstance(spec, DeltaSpec):
                raise TypeError(f"layers must hold each layer's cache_spec, not a {type(spec).__name__}")
            slots = self.first_checkpoint + checkpoints
            keys, values = spec.heads * spec.key_dim, spec.heads * spec.value_dim
            return DeltaStore(
                spec,
                wide(slots, spec.heads, spec.key_dim, spec.value_dim),
                wide(slots, spec.conv_size - 1, 2 * keys + values),
                wide(sequences, max_drafts, 3 * keys + 2 * values),
                wide(sequences, max_drafts, keys + spec.heads),
            )

        self.device, self.max_drafts = device, max_drafts
        self.layers = tuple(map(allocate, specs))
        self.delta = [layer for layer in self.layers if isinstance(layer, DeltaStore)]
        latent = [layer for layer in self.layers if isinstance(layer, LatentStore)]
        self._paged = [x for layer in latent for x in (layer.rows, layer.index_keys) if x is not None]
        self._slotted = [x for layer in self.delta for x in (layer.states, layer.histories)]
        # The first tensor that each layer writes.
        self._main = [x.rows if isinstance(x, LatentStore) else x.histories for x in self.layers]
        self._logs = [x for layer in self.delta for x in (layer.draft_inputs, layer.draft_gates)]

        expanded = sum(layer.spec.expanded_dim + layer.spec.index_dim for layer in latent)
        self.footprint = Footprint(
            per_token=_entry_bytes(self._paged) // page_size,
            expanded_per_token=expanded * dtype.itemsize,
            per_sequence=own_slots * _entry_bytes(self._slotted) + _entry_bytes(self._logs),
            per_checkpoint=_entry_bytes(self._slotted),
            total=sum(tensor.nbytes for tensor in (*self._paged, *self._slotted, *self._logs)),
        )

    def copy_page(self, source: int, target: int, rows: int) -> None:
        for tensor in self._paged:
            tensor[target, :rows] = tensor[source, :rows]

    def copy_slot(self, source: int, target: int) -> None:
        for tensor in self._slotted:
            tensor[target] = tensor[source]

    def copy_drafts(self, source: int, target: int) -> None:
        for tensor in self._logs:
            tensor[target] = tensor[source]

    def replay_drafts(self, rows: np.ndarray, kept: np.ndarray, slots: np.ndarray, fresh: np.ndarray) -> None:
        """Advances `slots` over the first `kept` drafts of the sequences in `rows`."""
        bounds = np.append(0, kept.cumsum())
        drafts = np.arange(bounds[-1]) + (rows * self.max_drafts - bounds[:-1]).repeat(kept)
        arrays = (drafts, slots, fresh, bounds)
        indices = [torch.from_numpy(x.astype(np.int32)).to(self.device, non_blocking=True) for x in arrays]
        for layer in self.delta:
            layer.replay_drafts(*indices)

    def versions(self) -> list[int]:
        """A number for each layer, which changes when the layer runs."""
        return [tensor._version for tensor in self._main]

    def expect_written(self, versions: Sequence[int]) -> None:
        # Rows and slots that a layer skipped would still hold their last owner's data.
        for index, (tensor, old) in enumerate(zip(self._main, versions)):
            if tensor._version == old:
                raise RuntimeError(f"the step ended, but no layer ran with cache=batch.layer({index})")

    def states_changed(self, versions: Sequence[int]) -> bool:
        changed = (layer for layer, old, new in zip(self.layers, versions, self.versions()) if old != new)
        return any(isinstance(layer, DeltaStore) for layer in changed)


def _entry_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes // len(tensor) for tensor in tensors)
