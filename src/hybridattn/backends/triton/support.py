"""Which GPUs the kernels run on. Asking loads no compiler."""

from functools import cache
from importlib.util import find_spec

import torch

# Older cards have no bfloat16 products and no asynchronous copies.
_OLDEST = (8, 0)


def why_unsupported(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on a CUDA device, or None if they can."""
    if torch.version.hip is not None:
        return f"{device} is an AMD GPU, and the Triton kernels need an NVIDIA GPU"
    return _why_unsupported(device.index)


# `torch.compiler.assume_constant_result` sets this mark too, but it imports the compiler.
why_unsupported._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _why_unsupported(index: int | None) -> str | None:
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except (AssertionError, RuntimeError):
        return None  # Without a GPU the tensors are fake ones, for which no kernel runs.
    if (major, minor) < _OLDEST:
        return f"cuda:{index or 0} is sm_{major}{minor}, and the Triton kernels need sm_80 or newer"
    if find_spec("triton") is None:
        return "Triton is not installed; pip install 'hybridattn[triton]'"
    return None


def require_support(device: torch.device) -> None:
    reason = why_unsupported(device)
    if reason is not None:
        raise ValueError(f"{reason}; backend='reference' runs on any device")
