"""Cache writes and FP8 quantisation in plain PyTorch."""

import torch
from torch import Tensor

from hybridattn.ops.cache_write.call import Call
from hybridattn.ops.rows.fp8 import LARGEST_E4M3, SCALE_GROUP


def write_cache(call: Call) -> None:
    cache, rows, rope, slots = call.cache, call.rows, call.rope, call.slots
    parts = [rows] if rope is None else [rows, rope]
    if cache.dtype is torch.uint8:
        parts = [*_quantise(rows.double()), *(part.bfloat16() for part in parts[1:])]
        parts = [part.clone(memory_format=torch.contiguous_format).view(torch.uint8) for part in parts]
    real = slots >= 0
    if real.any():
        slots, page_size = slots[real].long(), cache.shape[1]
        cache[slots // page_size, slots % page_size] = torch.cat(parts, 1)[real].to(cache.dtype)


def _quantise(latent: Tensor) -> tuple[Tensor, Tensor]:
    groups = latent.split(SCALE_GROUP, 1)
    largest = torch.stack([group.abs().amax(1) for group in groups], 1)
    scales = (largest / LARGEST_E4M3).log2().ceil().clamp(min=-126).exp2()
    values = torch.cat([group / scale[:, None] for group, scale in zip(groups, scales.T)], 1)
    return values.float().to(torch.float8_e4m3fn), scales.float()
