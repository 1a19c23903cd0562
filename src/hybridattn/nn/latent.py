"""The Multi-head Latent Attention layer, dense or sparse."""

from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from hybridattn.cache import LatentSpec, LayerCache
from hybridattn.mixers import RowState, Selection, latent_mixer
from hybridattn.mixers.derived import DerivedMatrix, answer_to_identity
from hybridattn.mixers.latent import indexer_layout, plan_runs, select_keys, wants_matrix
from hybridattn.mixers.modules import is_plain, project
from hybridattn.nn.indexer import Indexer, IndexerConfig
from hybridattn.nn.inputs import check_inputs, check_sizes, positions_of, rows_of
from hybridattn.nn.norms import RMSNorm
from hybridattn.nn.parameters import Device, Factory, Layer
from hybridattn.nn.rotary import Rope, check_rope
from hybridattn.ops.common.modes import unfollowed_mode
from hybridattn.ops.indexer_loss.api import index_scores, indexer_kl_loss
from hybridattn.ops.latent_attention.cost import Form
from hybridattn.ops.linear.api import linear, linear_per_head

_PLAIN_ROPE = Rope()


class MultiHeadLatentAttention(Layer):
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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, heads=heads, latent_dim=latent_dim, query_rank=query_rank)
        check_sizes(nope_dim=nope_dim, value_dim=value_dim, rope_dim=rope_dim or None)
        check_rope(rope, rope_dim)
        _check_options(indexer, form)
        self.hidden_size, self.heads, self.latent_dim = hidden_size, heads, latent_dim
        self.nope_dim, self.rope_dim, self.value_dim = nope_dim, rope_dim, value_dim
        self.query_rank, self.form, self.fold_values = query_rank, form, fold_values
        self.rope = rope if rope_dim else None
        self.scale = (nope_dim + rope_dim) ** -0.5 * (rope.yarn.score_factor if rope and rope.yarn else 1)
        self.shares_selection = indexer == "shared"
        self._folded: tuple[Any, ...] | None = None
        self._derived = DerivedMatrix()

        factory = Factory(device=device, dtype=dtype)
        projection = partial(nn.Linear, **factory)
        if query_rank is None:
            self.q_proj = projection(hidden_size, heads * (nope_dim + rope_dim), bias=False)
        else:
            self.q_a_proj = projection(hidden_size, query_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(query_rank, norm_eps, **factory)
            self.q_b_proj = projection(query_rank, heads * (nope_dim + rope_dim), bias=False)
        self.kv_a_proj_with_mqa = projection(hidden_size, latent_dim + rope_dim, bias=bias)
        self.kv_a_layernorm = RMSNorm(latent_dim, norm_eps, **factory)
        self.kv_b_proj = projection(latent_dim, heads * (nope_dim + value_dim), bias=False)
        self.o_proj = projection(heads * value_dim, hidden_size, bias=bias)
        self.g_proj = projection(hidden_size, heads, bias=False) if output_gate else None
        self.indexer = None
        if isinstance(indexer, IndexerConfig):
            self.indexer = Indexer(
                indexer, hidden_size, query_rank or hidden_size, self.rope, rope_dim, factory
            )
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
        query_input = x if self.query_rank is None else self.q_a_layernorm(project(self.q_a_proj, x))
        q = project(self.q_proj, x) if self.query_rank is None else project(self.q_b_proj, query_input)
        q = q.view(*x.shape[:2], self.heads, self.nope_dim + self.rope_dim)
        q_nope, q_rope = q.split_with_sizes([self.nope_dim, self.rope_dim], -1)
        rows = project(self.kv_a_proj_with_mqa, x)
        latent, k_rope = rows.split_with_sizes([self.latent_dim, self.rope_dim], -1)
        latent = self.kv_a_layernorm(latent)
        if self.rope is not None:
            positions = positions_of(x, cache, cu_seqlens, positions)
            rotation = self.rope.at(positions, self.rope_dim, q.dtype)
            q_rope, k_rope = rotation.apply(q_rope), rotation.apply(k_rope.unsqueeze(2)).squeeze(2)

        state = rows_of(x, cache, cu_seqlens)
        extras: list[Any] = []
        if self.indexer is not None:
            with torch.set_grad_enabled(return_indexer_loss and torch.is_grad_enabled()):
                scoring: tuple[Tensor, Tensor, Tensor] = self.indexer(x, query_input, positions)
            config = self.indexer.config
            selection = select_keys(*scoring, state, topk=config.topk, block_size=config.block_size)
            if return_indexer_loss:
                queries = linear_per_head(q_nope.detach(), self._key_up(latent).mT), q_rope
                extras.append(self._indexer_loss(scoring, queries, (latent, k_rope), selection, state))
        if return_selection:
            extras.insert(0, selection)

        folded = self._folded_weight(q_nope, state) if self.fold_values else None
        if folded is None:
            up = self._up_projection(q_nope, latent, state, selection)
        else:
            up = {"key_up": self._halves(self.kv_b_proj.weight)[0], "form": self.form}
        rotary = q_rope if self.rope_dim else None
        out = latent_mixer(q_nope, rotary, latent, k_rope, state, scale=self.scale, selection=selection, **up)
        if self.g_proj is not None:
            out = out * project(self.g_proj, x).sigmoid().unsqueeze(-1)
        out = out.flatten(2)
        out = project(self.o_proj, out) if folded is None else linear(out, folded, self.o_proj.bias)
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

    def _up_projection(
        self, q_nope: Tensor, latent: Tensor, state: RowState, selection: Selection | None
    ) -> dict[str, Any]:
        """The keywords that give `kv_b_proj` to the mixer."""
        module, form = self.kv_b_proj, self.form
        if is_plain(module, nn.Linear):
            return {"up_weight": module.weight, "form": form}
        absorbs = form == "absorbed"
        if form is None:
            absorbs = wants_matrix(q_nope, latent, state, value_dim=self.value_dim, selection=selection)
        matrix = self._derived.of(module, latent) if absorbs else None
        return {"up_weight": matrix, "expand": module, "form": "expanded" if matrix is None else form}

    @torch.no_grad()
    def _key_up(self, latent: Tensor) -> Tensor:
        """For the indexer's target, which takes no gradient."""
        module = self.kv_b_proj
        plain = is_plain(module, nn.Linear)
        return self._halves(module.weight.detach() if plain else answer_to_identity(module, latent))[0]

    def _halves(self, up_weight: Tensor) -> tuple[Tensor, ...]:
        """`key_up` [H,Kn,R] and `value_up` [H,V,R]."""
        return up_weight.view(self.heads, -1, self.latent_dim).split_with_sizes(
            [self.nope_dim, self.value_dim], 1
        )

    def _indexer_loss(
        self,
        scoring: tuple[Tensor, Tensor, Tensor],
        queries: tuple[Tensor, Tensor],
        kv: tuple[Tensor, Tensor],
        selection: Selection,
        state: RowState,
    ) -> Tensor:
        q, k, weights = scoring
        (k, layout), (kv, _) = indexer_layout(k, state), indexer_layout(kv, state)
        keywords = {"block_size": selection.block_size, **layout}
        scores = index_scores(q, k, weights, selection.indices, **keywords)
        return indexer_kl_loss(scores, queries, kv, selection.indices, scale=self.scale, **keywords)

    def _folded_weight(self, q_nope: Tensor, state: RowState) -> Tensor | None:
        """[hidden_size,H*R], or None where this call cannot use it."""
        if torch.compiler.is_compiling() or unfollowed_mode():
            return None
        if not (is_plain(self.kv_b_proj, nn.Linear) and is_plain(self.o_proj, nn.Linear)):
            return None
        if any(run.form != "absorbed" for run in plan_runs(q_nope, self.kv_b_proj.weight, state, self.form)):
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
                torch.autocast(q_nope.device.type, enabled=False),
            ):
                weight = torch.einsum("ohv,hvr->ohr", per_head, self._halves(sources[0])[1]).flatten(1)
            # Holding the sources keeps their addresses from being used again.
            self._folded = stamp, weight, [source.detach() for source in sources]
        return self._folded[1]

    def train(self, mode: bool = True) -> Self:
        _forget_fold(self)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, scale={self.scale:.6g}, rope={self.rope}"


def _check_options(indexer: object, form: Form | None) -> None:
    if not (indexer in (None, "shared") or isinstance(indexer, IndexerConfig)):
        raise ValueError(f"indexer must be an IndexerConfig, 'shared' or None, not {indexer!r}")
    if form not in (None, "absorbed", "expanded"):
        raise ValueError(f"form must be 'absorbed', 'expanded' or None, not {form!r}")
    if form == "expanded" and indexer is not None:
        raise ValueError("form cannot be 'expanded' with an indexer: sparse attention is always absorbed")


def _forget_fold(layer: MultiHeadLatentAttention, *_: Any) -> None:
    layer._folded = None
