"""The sizes of the engine's cache, from the memory that is free."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hybridattn.cache import HybridCache, Spec

_CPU_SHARE, _GPU_SHARE = 0.5, 0.75  # of the free memory. The rest is for activations, and for other programs.
_CPU_SEQUENCES, _GPU_SEQUENCES = 32, 256
_MOST_TOKENS = 2**24
_CHECKPOINTS_PER_SEQUENCE = 4
# A container's limit, its use, and the part of that which the kernel can drop: for cgroups v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = 1024 * _figure(Path("/proc/meminfo"), "MemAvailable:")
    for folder, limit_file, use_file, droppable in _CGROUPS:
        path = Path(folder, limit_file)
        if path.exists() and (limit := path.read_text().strip()) != "max":
            used = int(path.with_name(use_file).read_text()) - _figure(
                path.with_name("memory.stat"), droppable
            )
            free = min(free, int(limit) - used)
    return max(free, 0)


def _figure(path: Path, name: str) -> int:
    fields = path.read_text().split()
    return int(fields[fields.index(name) + 1]) if name in fields else 0


def make_cache(
    specs: Sequence[Spec],
    device: torch.device,
    *,
    pages: int | None,
    max_sequences: int | None,
    checkpoints: int | None,
    **fixed: Any,
) -> tuple[HybridCache, int]:
    """Returns the cache and its `max_sequences`.

    Live sequences and checkpoints get up to a quarter of the budget each, and pages get the rest.
    """
    on_gpu = device.type == "cuda"
    budget = int(free_memory(device) * (_GPU_SHARE if on_gpu else _CPU_SHARE))
    plan = HybridCache(specs, pages=2**14, max_sequences=1, device="meta", **fixed)
    costs = plan.footprint
    if max_sequences is None:
        most = _GPU_SEQUENCES if on_gpu else _CPU_SEQUENCES
        max_sequences = max(min(budget // 4 // max(costs.per_sequence, 1), most), 1)
    if checkpoints is None:
        affordable = budget // 4 // max(costs.per_checkpoint, 1)
        checkpoints = max(min(affordable, _CHECKPOINTS_PER_SEQUENCE * max(max_sequences, 16)), 2)
    if pages is None:
        left = budget - max_sequences * costs.per_sequence - checkpoints * costs.per_checkpoint
        pages = min(left // max(costs.per_token, 1), _MOST_TOKENS) // plan.page_size
        if pages < 1:
            raise MemoryError(
                f"{budget:,} B of memory can be spared, which leaves no room for pages beside "
                f"max_sequences={max_sequences} and checkpoints={checkpoints}; lower them, or pass pages"
            )
    cache = HybridCache(
        specs, pages=pages, max_sequences=max_sequences, checkpoints=checkpoints, device=device, **fixed
    )
    return cache, max_sequences
