"""The Multi-head Latent Attention layer, dense or sparse."""

from typing import Any, Literal, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.cache import LatentSpec, LatentStore, LayerCache
from hybridattn.nn.indexer import Indexer, IndexerConfig, Selection
from hybridattn.nn.inputs import check_inputs, check_sizes
from hybridattn.nn.keys import Group, group_sequences, longest_packed, packed_layout, paged_layout
from hybridattn.nn.projection import Projection, is_plain
from hybridattn.nn.rotary import Rope, default_positions
from hybridattn.ops.attention.api import Rows
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.common import checks
from hybridattn.ops.indexer.api import index_topk
from hybridattn.ops.indexer_loss.api import index_scores, indexer_kl_loss
from hybridattn.ops.latent_attention.api import Form, choose_form, latent_attention
from hybridattn.ops.linear.api import linear

_PLAIN_ROPE = Rope()


class MultiHeadLatentAttention(nn.Module):
    """Causal attention whose keys and values come from one normed latent and one rotary key a token.

    Args:
        nope_dim, rope_dim: the two parts of a head's query and key. All heads share the key's second part.
        query_rank: compresses queries through this many channels.
        rope: None leaves the `rope_dim` channels unrotated, as Kimi Linear does.
        indexer: makes the layer sparse. With "shared" it takes the selection of an earlier layer.
        bias: gives the two down-projections and the output projection a bias.
        output_gate: multiplies each head's output by a sigmoid of the input.
        form: forces "absorbed" or "expanded". By default each sequence takes the cheaper one.
        fold_values: multiplies the value projection into the output projection ahead of time, for eager
            absorbed calls without gradients. That matrix is `latent_dim / value_dim` times as large.

    Attributes:
        cache_spec: what `HybridCache` keeps for this layer.
        scale: the softmax scale, from the expanded key width and YaRN.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        heads: int,
        latent_dim: int = 512,
        nope_dim: int = 128,
        rope_dim: int = 64,
        value_dim: int = 128,
        query_rank: int | None = None,
        rope: Rope | None = _PLAIN_ROPE,
        indexer: IndexerConfig | Literal["shared"] | None = None,
        bias: bool = False,
        output_gate: bool = False,
        norm_eps: float = 1e-6,
        form: Form | None = None,
        fold_values: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, heads=heads, latent_dim=latent_dim, query_rank=query_rank)
        check_sizes(nope_dim=nope_dim, value_dim=value_dim, rope_dim=rope_dim or None)
        _check_options(rope, rope_dim, indexer, form)
        self.hidden_size, self.heads, self.latent_dim = hidden_size, heads, latent_dim
        self.nope_dim, self.rope_dim, self.value_dim = nope_dim, rope_dim, value_dim
        self.query_rank, self.form, self.fold_values = query_rank, form, fold_values
        self.rope = rope if rope_dim else None
        self.scale = (nope_dim + rope_dim) ** -0.5 * (rope.yarn.score_factor if rope and rope.yarn else 1)
        self.shares_selection = indexer == "shared"
        self._folded: tuple[Any, ...] | None = None

        if query_rank is None:
            self.q_proj = Projection(hidden_size, heads * (nope_dim + rope_dim), bias=False)
        else:
            self.q_a_proj = Projection(hidden_size, query_rank, bias=bias)
            self.q_a_layernorm = _RMSNorm(query_rank, norm_eps)
            self.q_b_proj = Projection(query_rank, heads * (nope_dim + rope_dim), bias=False)
        self.kv_a_proj_with_mqa = Projection(hidden_size, latent_dim + rope_dim, bias=bias)
        self.kv_a_layernorm = _RMSNorm(latent_dim, norm_eps)
        self.kv_b_proj = Projection(latent_dim, heads * (nope_dim + value_dim), bias=False)
        self.o_proj = Projection(heads * value_dim, hidden_size, bias=bias)
        self.g_proj = Projection(hidden_size, heads, bias=False) if output_gate else None
        self.indexer = None
        if isinstance(indexer, IndexerConfig):
            self.indexer = Indexer(indexer, hidden_size, query_rank or hidden_size, self.rope, rope_dim)
        self.cache_spec = LatentSpec(
            latent_dim=latent_dim,
            rope_dim=rope_dim,
            index_dim=0 if self.indexer is None else self.indexer.config.head_dim,
            expanded_dim=heads * (nope_dim + value_dim) + rope_dim,
        )
        self.register_load_state_dict_post_hook(_forget_fold)

    def forward(
        self,
        x: Tensor,
        *,
        cache: LayerCache | None = None,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
        selection: Selection | None = None,
        return_selection: bool = False,
        return_indexer_loss: bool = False,
    ) -> Any:
        """Maps [B,T,hidden_size] to the same shape.

        Args:
            cache: `batch.layer(index)` of the current step, whose tokens `x` [1,T,hidden_size] holds.
            cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1, without a cache.
            positions: [B,T] or [1,T], for RoPE alone. By default each sequence counts from 0.
            selection: an earlier layer's, for a "shared" layer. A layer with an indexer makes its own.
            return_selection: also return the selection that was used.
            return_indexer_loss: also return, last, the `indexer_kl_loss` that trains the indexer alone.
        """
        check_inputs(x, self.hidden_size, self.cache_spec, cache, cu_seqlens)
        self._check_sparsity(x, cache, selection, return_indexer_loss)
        query_input = x if self.query_rank is None else self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_proj(x) if self.query_rank is None else self.q_b_proj(query_input)
        q = q.view(*x.shape[:2], self.heads, self.nope_dim + self.rope_dim)
        q_nope, q_rope = q.split_with_sizes([self.nope_dim, self.rope_dim], -1)
        latent, k_rope = self.kv_a_proj_with_mqa(x).split_with_sizes([self.latent_dim, self.rope_dim], -1)
        latent = self.kv_a_layernorm(latent)
        if self.rope is not None:
            positions = _positions(x, cache, cu_seqlens, positions)
            rotation = self.rope.at(positions, self.rope_dim, q.dtype)
            q_rope, k_rope = rotation.apply(q_rope), rotation.apply(k_rope.unsqueeze(2)).squeeze(2)

        kv: Rows = (latent, k_rope)
        if cache is None:
            layout: dict[str, Any] = {}
            if cu_seqlens is not None:
                longest = longest_packed(cu_seqlens, x.shape[1])
                layout = {"cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens, "max_seq_len": longest}
            groups = [Group(slice(None), self.form, layout)]
        else:
            kv = _append(cast(LatentStore, cache.store).rows, (latent[0], k_rope[0]), cache)
            groups = group_sequences(cache.batch, self.form, self._cheaper_form)

        up = _matrix(self.kv_b_proj, latent).view(self.heads, -1, self.latent_dim)
        key_up, value_up = up.split_with_sizes([self.nope_dim, self.value_dim], 1)
        extras: list[Any] = []
        if self.indexer is not None:
            with torch.set_grad_enabled(return_indexer_loss and torch.is_grad_enabled()):
                scoring = self.indexer(x, query_input, positions)
            selection = self._select(scoring, cache, cu_seqlens)
            if return_indexer_loss:
                queries = torch.einsum("bthk,hkr->bthr", q_nope.detach(), key_up.detach()), q_rope
                extras.append(self._indexer_loss(scoring, queries, (latent, k_rope), selection, cu_seqlens))
        if return_selection:
            extras.insert(0, selection)

        folded = self._folded_weight(value_up, groups) if self.fold_values else None
        ups = key_up, value_up if folded is None else None
        parts = [self._attend(q_nope, q_rope, kv, ups, selection, group) for group in groups]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if self.g_proj is not None:
            out = out * self.g_proj(x).sigmoid().unsqueeze(-1)
        out = out.flatten(2)
        out = self.o_proj(out) if folded is None else linear(out, folded, self.o_proj.bias)
        return (out, *extras) if extras else out

    def _check_sparsity(
        self, x: Tensor, cache: LayerCache | None, selection: Selection | None, wants_loss: bool
    ) -> None:
        if selection is not None and not isinstance(selection, Selection):
            raise TypeError(f"selection must be a Selection, not {type(selection).__name__}")
        if selection and self.shares_selection and (shape := selection.indices.shape[:2]) != x.shape[:2]:
            raise ValueError(f"selection is for tokens of shape {list(shape)}, not {list(x.shape[:2])}")
        if self.shares_selection and selection is None:
            raise ValueError("selection is required: this layer shares that of an earlier layer's indexer")
        if selection is not None and not self.shares_selection and self.indexer is None:
            raise ValueError("selection was given to a dense layer; make the layer with indexer='shared'")
        if wants_loss and (self.indexer is None or cache is not None):
            raise ValueError("return_indexer_loss needs a layer with an indexer, and no cache")

    def _cheaper_form(self, queries: int, keys: int) -> Form:
        return choose_form(
            queries, keys, latent_dim=self.latent_dim, nope_dim=self.nope_dim, value_dim=self.value_dim
        )

    def _attend(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        kv: Rows,
        ups: tuple[Tensor, Tensor | None],
        selection: Selection | None,
        group: Group,
    ) -> Tensor:
        tokens, form, keywords = group
        if selection is not None:
            keywords = {**keywords, **selection._asdict(), "indices": selection.indices[:, tokens]}
        if tokens.start is not None:
            q_nope, q_rope = q_nope[:, tokens], q_rope[:, tokens]
        rope = q_rope if self.rope_dim else None
        return latent_attention(q_nope, rope, kv, *ups, scale=self.scale, form=form, **keywords)

    def _select(
        self, scoring: tuple[Tensor, Tensor, Tensor], cache: LayerCache | None, cu_seqlens: Tensor | None
    ) -> Selection:
        q, k, weights = scoring
        layout = {}
        if cache is not None:
            k = _append(cast(Tensor, cast(LatentStore, cache.store).index_keys), (k[0],), cache)
            layout = paged_layout(cache.batch)
        elif cu_seqlens is not None:
            k, layout = k.transpose(0, 1), packed_layout(cu_seqlens, q.shape[1])
        config = cast(Indexer, self.indexer).config
        indices = index_topk(q, k, weights, config.topk, block_size=config.block_size, **layout)
        return Selection(indices, config.block_size, config.topk * config.block_size)

    def _indexer_loss(
        self,
        scoring: tuple[Tensor, Tensor, Tensor],
        queries: tuple[Tensor, Tensor],
        kv: tuple[Tensor, Tensor],
        selection: Selection,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        q, k, weights = scoring
        keywords: dict[str, Any] = {"block_size": selection.block_size}
        if cu_seqlens is not None:
            k, kv = k.transpose(0, 1), (kv[0].transpose(0, 1), kv[1].transpose(0, 1))
            keywords.update(packed_layout(cu_seqlens, q.shape[1]))
        scores = index_scores(q, k, weights, selection.indices, **keywords)
        return indexer_kl_loss(scores, queries, kv, selection.indices, scale=self.scale, **keywords)

    def _folded_weight(self, value_up: Tensor, groups: list[Group]) -> Tensor | None:
        """[hidden_size,H*R], or None where this call cannot use it."""
        if torch.compiler.is_compiling() or any(group.form != "absorbed" for group in groups):
            return None
        if not (is_plain(self.kv_b_proj) and is_plain(self.o_proj)):
            return None
        sources = self.kv_b_proj.weight, self.o_proj.weight
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in sources):
            self._folded = None
            return None
        stamp = [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in sources]
        if self._folded is None or self._folded[0] != stamp:
            per_head = sources[1].view(self.hidden_size, self.heads, self.value_dim)
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(value_up.device.type, enabled=False),
            ):
                weight = torch.einsum("ohv,hvr->ohr", per_head, value_up).flatten(1)
            # Holding the sources keeps their addresses from being used again.
            self._folded = stamp, weight, [source.detach() for source in sources]
        return self._folded[1]

    def train(self, mode: bool = True) -> Self:
        _forget_fold(self)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, scale={self.scale:.6g}, rope={self.rope}"


class _RMSNorm(nn.RMSNorm):
    """Keeps the dtype of its input under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)


def _check_options(rope: Rope | None, rope_dim: int, indexer: object, form: Form | None) -> None:
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope or None, not {type(rope).__name__}")
    if rope is not None and rope_dim % 2:
        raise ValueError(f"rope_dim must be even, because RoPE rotates pairs, but is {rope_dim}")
    if not (indexer in (None, "shared") or isinstance(indexer, IndexerConfig)):
        raise ValueError(f"indexer must be an IndexerConfig, 'shared' or None, not {indexer!r}")
    if form not in (None, "absorbed", "expanded"):
        raise ValueError(f"form must be 'absorbed', 'expanded' or None, not {form!r}")
    if form == "expanded" and indexer is not None:
        raise ValueError("form cannot be 'expanded' with an indexer: sparse attention is always absorbed")


def _positions(
    x: Tensor, cache: LayerCache | None, cu_seqlens: Tensor | None, given: Tensor | None
) -> Tensor:
    if given is None:
        return default_positions(x, cu_seqlens) if cache is None else cache.batch.positions
    rows = checks.leading("positions", given, "B,T", checks.INDICES)[0]
    checks.expect("positions", given, (1 if rows == 1 else len(x), x.shape[1]), checks.INDICES, x.device)
    return given


def _append(pages: Tensor, parts: tuple[Tensor, ...], cache: LayerCache) -> Tensor:
    dtype = parts[0].dtype
    if pages.dtype is not dtype and pages.dtype is not torch.uint8:
        raise TypeError(f"the cache's pages are {pages.dtype}; make it with dtype={dtype}")
    write_cache(pages, parts[0] if len(parts) == 1 else (parts[0], parts[1]), cache.batch.row_slots)
    return pages


def _matrix(projection: nn.Linear, like: Tensor) -> Tensor:
    """The matrix of a projection, also of one that an adapter wraps or that is quantised."""
    if is_plain(projection):
        return projection.weight
    return projection(torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)).T.contiguous()


def _forget_fold(layer: MultiHeadLatentAttention, *_: Any) -> None:
    layer._folded = None
