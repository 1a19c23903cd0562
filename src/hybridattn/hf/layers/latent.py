"""MLA and DSA layers. Their stand-in's `expand_kv` hands on the cached latents, unexpanded."""

from typing import Any

import torch
from torch import Tensor, nn

from hybridattn.cache import LatentSpec
from hybridattn.hf.allowed import PLAIN_TENSORS, STEP
from hybridattn.hf.batch import masks
from hybridattn.hf.batch.masks import Visibility
from hybridattn.hf.batch.step import Step
from hybridattn.hf.decoding import Decoding
from hybridattn.hf.layers.softmax import SoftmaxLayer
from hybridattn.hf.patches import is_bypassable
from hybridattn.hf.source import family_of, names_in, parameters_of
from hybridattn.hf.states import row_state
from hybridattn.mixers import Selection, latent_mixer
from hybridattn.mixers.derived import DerivedMatrix
from hybridattn.mixers.latent import wants_matrix

_EXPANSION_ATTRIBUTES = {"kv_b_proj", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}
_FOREIGN_EXPANSION = "its forward or expand_kv is not transformers' own"


class LatentAttention(SoftmaxLayer):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        if not hasattr(module, "kv_b_proj"):
            return None
        shares = "prev_topk_indices" in parameters_of(type(module).forward)
        return "DSA" if shares or getattr(module, "indexer", None) is not None else "MLA"

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        forward, expand = type(module).forward, getattr(type(module), "expand_kv", None)
        if expand is None or "expand_kv" in vars(module) or None in (family_of(forward), family_of(expand)):
            return _FOREIGN_EXPANSION
        read = {name for name in names_in(expand) if hasattr(module, name)}
        if not read <= _EXPANSION_ATTRIBUTES or "expand_kv" not in names_in(forward):
            return "it expands its latents in an unknown way"
        return SoftmaxLayer.unrecognised(module)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.stock_expansion = type(module).expand_kv
        self.derived = DerivedMatrix()

    def obstacle(self, module: Any) -> str | None:
        if type(module).expand_kv is not self.stock_expansion or "expand_kv" in module.__dict__:
            return _FOREIGN_EXPANSION
        return super().obstacle(module)

    def expand(self, module: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return module.expand_kv(keys, values)

    def decoding(self, module: Any, hidden: Tensor, step: Step, keywords: dict[str, Any]) -> Decoding | None:
        """A wrapped up-projection is probed here, outside the tape, which is then given its matrix."""
        projection = module._modules["kv_b_proj"]
        if _plain_weight(projection, hidden) is not None:
            return super().decoding(module, hidden, step, keywords)
        matrix = self.derived.unchanged(projection, hidden)
        if matrix is None or (found := super().decoding(module, hidden, step, keywords)) is None:
            return None
        step.matrices[id(projection)] = matrix
        return found._replace(tensors=(*found.tensors, matrix))

    def attend(
        self,
        module: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Visibility,
        keywords: dict[str, Any],
    ) -> Tensor:
        if seen.listed is not None:
            seen = masks.as_selection(seen.listed)
        nope_dim, width = module.qk_nope_head_dim, query.shape[3]
        q_nope, q_rope = query.split_with_sizes([nope_dim, width - nope_dim], 3)
        latent, projection = keys.squeeze(2), module._modules["kv_b_proj"]
        state = row_state(seen, module, (keys, values), lambda: _spec(module, query, keys, seen.window))
        selection = None if seen.indices is None else Selection(seen.indices, 1, seen.dense_below)
        weight, expand = _plain_weight(projection, latent), None
        if weight is None:
            # Stock gives the module latents with an axis for their one head, which a hook may rely on.
            def expand(rows: Tensor) -> Tensor:
                return projection(rows[:, None])[:, 0]

            if wants_matrix(q_nope, latent, state, value_dim=module.v_head_dim, selection=selection):
                weight = self._matrix(projection, latent, keywords.get(STEP))
        return latent_mixer(
            q_nope,
            q_rope if width > nope_dim else None,
            latent,
            values.squeeze(2),
            state,
            scale=keywords["scaling"],
            up_weight=weight,
            expand=expand,
            selection=selection,
            window=seen.window,
            sinks=keywords.get("s_aux"),
        )

    def _matrix(self, projection: Any, latent: Tensor, step: Step | None) -> Tensor | None:
        checked = step.matrices.pop(id(projection), None) if step is not None and step.matrices else None
        return self.derived.of(projection, latent) if checked is None else checked


def _spec(module: Any, query: Tensor, latent: Tensor, window: int | None) -> LatentSpec:
    _, _, heads, width = query.shape
    return LatentSpec(
        latent_dim=latent.shape[3],
        rope_dim=width - module.qk_nope_head_dim,
        expanded_dim=heads * (width + module.v_head_dim),
        window=window,
    )


def _plain_weight(projection: Any, latent: Tensor) -> Tensor | None:
    """The weight, if calling `projection` would only multiply by it."""
    if type(projection) is not nn.Linear or not is_bypassable(projection):
        return None
    weight = getattr(projection, "weight", None)
    if type(weight) not in PLAIN_TENSORS or projection.bias is not None:
        return None
    assert weight is not None
    usable = weight.dtype is latent.dtype or torch.is_autocast_enabled(latent.device.type)
    return weight if usable and weight.device == latent.device and weight.layout is torch.strided else None
