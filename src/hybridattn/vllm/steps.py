"""A step's metadata in the mixers' terms. vLLM has it built once a step for each group of layers."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from hybridattn.mixers import RowState
from hybridattn.ops.cache_write.api import write_cache


class RowStep(NamedTuple):
    slots: Tensor  # [T], where the new rows go
    layout: dict[str, Tensor]
    max_seq_len: int
    host_lengths: tuple[tuple[int, ...], tuple[int, ...]]


class PoolStep(NamedTuple):
    """The fields of `StatePools` that follow the pools."""

    slots: Tensor
    fresh: Tensor
    cu_seqlens: Tensor


class PagedRows(RowState):
    """One layer's pages [pages,page_size,D] in one step."""

    def __init__(self, pages: Tensor, step: RowStep) -> None:
        super().__init__(step.layout, step.max_seq_len, step.host_lengths)
        self.pages, self.slots = pages, step.slots

    def append_latents(self, latent: Tensor, k_rope: Tensor) -> Tensor:
        write_cache(self.pages, (latent[0], k_rope[0]), self.slots)
        return self.pages

    def append_index_keys(self, k: Tensor) -> Tensor:
        write_cache(self.pages, k[0], self.slots)
        return self.pages


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **options: Any) -> None:  # The parent's is abstract.
        super().__init__(*args, **options)


class RowStepBuilder(_Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> RowStep:
        step = common_attn_metadata
        bounds = step.query_start_loc_cpu.tolist()
        counts = tuple(end - start for start, end in pairwise(bounds))
        # Without speculative decoding, vLLM's upper bound is the exact length.
        lengths = tuple(step.seq_lens_cpu_upper_bound[: step.num_reqs].tolist())
        layout = {
            "cu_seqlens": step.query_start_loc,
            "seq_lens": step.seq_lens,
            "page_table": step.block_table_tensor,
        }
        return RowStep(step.slot_mapping[: bounds[-1]], layout, max(lengths), (counts, lengths))


class PoolStepBuilder(_Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PoolStep:
        step, caching = common_attn_metadata, self.vllm_config.cache_config.enable_prefix_caching
        table = mamba_get_block_table_tensor(
            step.block_table_tensor, step.seq_lens, self.kv_cache_spec, caching, 0
        )
        slots = table[:, 0].masked_fill(table[:, 0] == 0, -1)  # vLLM pads with block 0.
        return PoolStep(slots, step.compute_num_computed_tokens() == 0, step.query_start_loc)


class RowBackend(AttentionBackend):
    """Only tells vLLM which metadata a layer wants. The layer calls its mixer itself."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError

    @staticmethod
    def get_builder_cls() -> type:
        return RowStepBuilder


class PoolBackend(RowBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return PoolStepBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def layer_and_step(name: str) -> tuple[Any, Any]:
    """A layer that has a cache, and its metadata. That is None in vLLM's profiling runs."""
    context = get_forward_context()
    steps = context.attn_metadata
    return context.no_compile_layers[name], steps.get(name) if steps else None


def opaque(fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Makes a function a custom op, whose result looks like that of `fake`.

    vLLM traces a model once, in a run without metadata, and drops all guards. Whatever looks at the step
    must therefore be hidden from the compiler.
    """

    def register(function: Callable[..., Tensor]) -> Any:
        name = f"hybridattn_{function.__name__}"
        direct_register_custom_op(name, function, fake_impl=fake)
        return getattr(torch.ops.vllm, name).default

    return register
