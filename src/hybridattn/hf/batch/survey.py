"""What a stack of decoder layers is made of, as far as masks and packed samples are concerned."""

from typing import Any

from torch import nn

from hybridattn.hf.allowed import StockFunctions, words
from hybridattn.hf.batch.masks import FULL, LINEAR, SLIDING
from hybridattn.hf.layers.blockwise import BlockSparseAttention
from hybridattn.hf.layers.compressed import CompressedAttention
from hybridattn.hf.layers.delta import DeltaLayer
from hybridattn.hf.patches import has_own_forward
from hybridattn.hf.source import (
    family_of,
    hands_positions_to_masks,
    names_in,
    only_passes_on_masks,
    parameters_of,
)

# A stack that mentions any other mask may lay something over the causal one, so its masks are read.
_CAUSAL_MASK_NAMES = words(
    "attention_mask create_causal_mask create_compression_mask create_recurrent_attention_mask "
    "create_sliding_window_causal_mask conv_mask"
)
_ENCODER_SWITCH = "use_bidirectional_attention"
_ENCODER_MASK_NAMES = words("create_bidirectional_mask create_bidirectional_sliding_window_mask")
_CACHE_NAMES = words("cache cache_params past_key_values")


class Survey:
    """Walking a model takes longer than a decode step may, so this is kept until the layers change."""

    def __init__(self, stack: Any) -> None:
        self.softmax_layers: list[Any] = []
        self.whole_layers: list[Any] = []  # those of them whose patch also does their indexer's work
        self.delta_layers: list[Any] = []
        self.other_mixers: list[str] = []  # the names of modules that mix tokens in some other way
        self.holders: list[Any] = []  # the modules between the stack and its layers
        self._walk("", stack)
        self.holders = [x for x in self.holders if x is not stack]
        others = [x for x in self.softmax_layers if x not in self.whole_layers]
        self.indexers = [x.indexer for x in others if getattr(x, "indexer", None) is not None]
        parents = (stack, *self.holders, *self.softmax_layers, *self.delta_layers)
        self._children = [(x._modules, list(x._modules.values())) for x in parents]

        forward = type(stack).forward
        self.names = names = names_in(forward)
        mask_names = {name for name in names if "mask" in name or name == "block_sequence_ids"}
        self.is_causal = family_of(forward) is not None and mask_names <= _CAUSAL_MASK_NAMES
        # Some stacks are causal unless their config turns them into encoders.
        self.is_causal_by_default = (
            _ENCODER_SWITCH in names and mask_names <= _CAUSAL_MASK_NAMES | _ENCODER_MASK_NAMES
        )
        # Attention over a selection has no mask but that selection.
        self.only_selects = bool(self.indexers) and not any(
            "causal_mask" in name for name in names if "create" in name
        )
        self.masks_follow_positions = family_of(forward) is None or hands_positions_to_masks(forward)
        self.functions = StockFunctions(forward)
        self.has_windows = "create_sliding_window_causal_mask" in names
        self.windows_by_type = self.has_windows and SLIDING in names
        self._handlers = [x for x in self.holders if not isinstance(x, nn.ModuleList)] + self.softmax_layers
        self.can_skip_mask = (
            self.is_causal
            and bool(self.softmax_layers)
            and not self.other_mixers
            and not self.whole_layers
            and "create_causal_mask" in names
            and "create_compression_mask" not in names
            and set(getattr(stack.config, "layer_types", None) or ()) <= {FULL, SLIDING, LINEAR}
            and (
                "layer_types" in names
                if self.windows_by_type
                else not self.has_windows or "sliding_window" in names
            )
            and all(only_passes_on_masks(type(x).forward) for x in (stack, *self._handlers))
        )

    def _walk(self, name: str, module: Any) -> bool:
        """Sorts `module` and all below it. Returns whether any of them mixes tokens."""
        if DeltaLayer.kind_of(module):
            self.delta_layers.append(module)
            return True
        if name and hasattr(module, "is_causal"):
            self.softmax_layers.append(module)
            if CompressedAttention.kind_of(module) or BlockSparseAttention.kind_of(module):
                self.whole_layers.append(module)
                return True
            self.other_mixers += [
                f"{name}.{key}"
                for key, x in module.named_modules()
                if key and key != "indexer" and _mixes_tokens(x)
            ]
            return True
        below = [self._walk(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
        if any(below):
            self.holders.append(module)
            return True
        if _mixes_tokens(module):
            self.other_mixers.append(name)
            return True
        return False

    def is_causal_under(self, config: Any) -> bool:
        by_default = self.is_causal_by_default and not getattr(config, _ENCODER_SWITCH, True)
        return (self.is_causal or by_default) and getattr(config, "is_causal", True) is not False

    def is_current(self) -> bool:
        return all(list(children.values()) == known for children, known in self._children)

    def masks_are_private(self) -> bool:
        """Whether only transformers' own code handles a mask on its way to attention."""
        for module in self._handlers:
            if has_own_forward(module):
                return False
            for key in module._forward_pre_hooks_with_kwargs:
                # FSDP's hook only moves and casts the inputs.
                if not getattr(module._forward_pre_hooks[key], "__module__", "").startswith(
                    "torch.distributed"
                ):
                    return False
        return self.functions.obstacle() is None


def _mixes_tokens(module: nn.Module) -> bool:
    # Whatever carries anything from token to token needs the cache to decode.
    return isinstance(module, nn.Conv1d) or not _CACHE_NAMES.isdisjoint(parameters_of(type(module).forward))
