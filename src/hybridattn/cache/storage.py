"""What the library's own layers store: each one's spec, in the terms of `parts`, and its named tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hybridattn.cache.parts import DraftLog, PagedRows, Part, Slot
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.conv.api import causal_conv1d_update
from hybridattn.ops.kda.api import kda_update


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """What an MLA layer caches for each token.

    Attributes:
        index_dim: the width of an indexer key; 0 without an indexer.
        expanded_dim: the numbers that a token's per-head keys and values would take. It is only reported.
        window: keep only the rows of this many last tokens.
    """

    latent_dim: int
    rope_dim: int = 0
    index_dim: int = 0
    expanded_dim: int = 0
    window: int | None = None

    def parts(self) -> dict[str, Part]:
        width = self.latent_dim + self.rope_dim
        rows = PagedRows((width,), window=self.window, fp8_latent=self.latent_dim, expanded=self.expanded_dim)
        index_keys = PagedRows((self.index_dim,), window=self.window)
        return {"rows": rows, "index_keys": index_keys} if self.index_dim else {"rows": rows}

    def store(self, tensors: Mapping[str, Tensor]) -> "LatentStore":
        return LatentStore(self, tensors["rows"], tensors.get("index_keys"))


class LatentStore(NamedTuple):
    """One MLA layer's pages."""

    spec: LatentSpec
    rows: Tensor  # [pages,page_size,R+P], or uint8 FP8 rows
    index_keys: Tensor | None  # [pages,page_size,index_dim]


@dataclass(frozen=True, kw_only=True)
class KeyValueSpec:
    """What a grouped-query layer caches for each token, or for the last `window` tokens."""

    key_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None

    def parts(self) -> dict[str, Part]:
        return {
            "keys": PagedRows((self.key_heads, self.key_dim), window=self.window),
            "values": PagedRows((self.key_heads, self.value_dim), window=self.window),
        }

    def store(self, tensors: Mapping[str, Tensor]) -> "KeyValueStore":
        return KeyValueStore(self, **tensors)


class KeyValueStore(NamedTuple):
    """One grouped-query layer's pages. `batch.layout(window=spec.window)` addresses them."""

    spec: KeyValueSpec
    keys: Tensor  # [pages,page_size,G,K]
    values: Tensor  # [pages,page_size,G,V]

    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Puts a step's keys [1,T,G,K] and values [1,T,G,V] into the layout's `row_slots`."""
        write_cache(self.keys.flatten(2), k[0].flatten(1), slots)
        write_cache(self.values.flatten(2), v[0].flatten(1), slots)


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """What a delta-rule layer caches for each sequence. Its convolution runs over q, k and v side by side.

    Attributes:
        heads: value heads, each with a state.
        key_heads: heads of q and k, if there are fewer.
        gate_per_head: one decay for each head (Gated DeltaNet), not one for each key channel (KDA).
    """

    heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4
    key_heads: int | None = None
    gate_per_head: bool = False

    def __post_init__(self) -> None:
        if self.key_heads is not None and (self.key_heads < 1 or self.heads % self.key_heads):
            raise ValueError(f"key_heads is {self.key_heads}, which does not divide the {self.heads} heads")

    @property
    def key_channels(self) -> int:
        return (self.key_heads or self.heads) * self.key_dim

    def parts(self) -> dict[str, Part]:
        keys, values = self.key_channels, self.heads * self.value_dim
        decays = self.heads if self.gate_per_head else self.heads * self.key_dim
        return {
            "histories": Slot((self.conv_size - 1, 2 * keys + values)),
            "states": Slot((self.heads, self.key_dim, self.value_dim)),
            "draft_inputs": DraftLog(3 * keys + 2 * values),
            "draft_gates": DraftLog(decays + self.heads),
        }

    def store(self, tensors: Mapping[str, Tensor]) -> "DeltaStore":
        return DeltaStore(self, **tensors)


class DeltaStore(NamedTuple):
    """One delta-rule layer's slots, and the inputs of each sequence's latest draft tokens."""

    spec: DeltaSpec
    states: Tensor  # [slots,HV,K,V]
    histories: Tensor  # [slots,W-1,C], where C = 2 * H * K + HV * V
    draft_inputs: Tensor  # [sequences,max_drafts,C + H * K + HV * V]: the convolution's input, then k and v
    draft_gates: Tensor  # [sequences,max_drafts,HV * (K or 1) + HV]: g, then beta

    def record_drafts(self, slots: Tensor, x: Tensor, convolved: Tensor, g: Tensor, beta: Tensor) -> None:
        """Keeps what `replay_drafts` needs.

        Args:
            slots: the batch's `draft_slots`.
            x, convolved: [1,T,C], the convolution's input and output.
            g, beta: as given to `kda_update`, in float32.
        """
        write_cache(self.draft_inputs, (x[0], convolved[0, :, self.spec.key_channels :]), slots)
        write_cache(self.draft_gates, (g[0].flatten(1), beta[0]), slots)

    def replay_drafts(self, drafts: Tensor, slots: Tensor, fresh: Tensor, cu_seqlens: Tensor) -> None:
        """Advances `slots` over recorded drafts. It needs no weights and no other layer."""
        spec, channels = self.spec, self.histories.shape[2]
        inputs, gates = (log.flatten(0, 1)[drafts][None] for log in (self.draft_inputs, self.draft_gates))
        x, k, v = inputs.tensor_split([channels, channels + spec.key_channels], -1)
        k, v = k.unflatten(-1, (-1, spec.key_dim)), v.unflatten(-1, (spec.heads, -1))
        g, beta = gates.tensor_split([-spec.heads], -1)
        if not spec.gate_per_head:
            g = g.unflatten(-1, (spec.heads, -1))
        taps = x.new_zeros(channels, spec.conv_size)  # A history holds inputs, so any filter will do.
        causal_conv1d_update(x, taps, self.histories, slots, fresh=fresh, cu_seqlens=cu_seqlens)
        kda_update(k, k, v, g, beta, self.states, slots, fresh=fresh, cu_seqlens=cu_seqlens, qk_l2norm=True)
