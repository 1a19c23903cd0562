"""Grouped-query and multi-head attention layers, with windows, sinks and selections."""

from typing import Any

from torch import Tensor

from hybridattn.cache import KeyValueSpec
from hybridattn.hf.batch.masks import Visibility
from hybridattn.hf.layers.softmax import SoftmaxLayer
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import names_in, parameters_of
from hybridattn.hf.states import row_state
from hybridattn.mixers import Selection, grouped_mixer

SPARSE = "sparse grouped-query"
_ON_GPU = "on a GPU, grouped-query layers keep transformers' attention"


class GroupedAttention(SoftmaxLayer):
    serves_gpus = False

    @staticmethod
    def kind_of(module: Any) -> str | None:
        settings = vars(module)
        grouped = "num_key_value_groups" in settings and settings.get("is_causal") is True
        if not grouped or settings.get("layer_idx") is None or hasattr(module, "kv_b_proj"):
            return None
        if getattr(module, "indexer", None) is None:
            return "grouped-query"
        return SPARSE if hasattr(module.indexer, "index_qk_proj") else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        forward = type(module).forward
        if "hidden_states" not in parameters_of(forward)[:1] or any("flash" in x for x in names_in(forward)):
            return "it is an unknown variant of the attention layer"
        return SoftmaxLayer.unrecognised(module)

    def status(self, module: Any) -> str | None:
        keeps_stock = self.kind != SPARSE and any(x.is_cuda for x in module.parameters())
        return super().status(module) or (_ON_GPU if keeps_stock else None)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if (
            getattr(hidden, "is_cuda", False)
            and self.kind != SPARSE
            and type(kwargs.get("cache")) is not ServedCache
        ):
            self.tell(_ON_GPU)
            return self.stock(module, *args, **kwargs)
        return super().forward(module, *args, **kwargs)

    def input_obstacle(
        self, query: Tensor, keys: Tensor, values: Tensor, keywords: dict[str, Any]
    ) -> str | None:
        if keywords.get("indices") is not None and self.kind != SPARSE:
            return "it attends to a selection of keys"
        return super().input_obstacle(query, keys, values, keywords)

    def attend(
        self,
        module: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Visibility,
        keywords: dict[str, Any],
    ) -> Tensor:
        scale, sinks = keywords.get("scaling"), keywords.get("s_aux")
        state = row_state(seen, module, (keys, values), lambda: key_value_spec(keys, values, seen.window))
        selection = None if seen.indices is None else Selection(seen.indices, 1, seen.dense_below)
        return grouped_mixer(
            query, keys, values, state, scale=scale, window=seen.window, sinks=sinks, selection=selection
        )


def key_value_spec(keys: Tensor, values: Tensor, window: int | None) -> KeyValueSpec:
    _, _, heads, width = keys.shape
    return KeyValueSpec(key_heads=heads, key_dim=width, value_dim=values.shape[3], window=window)
