"""What PyTorch is doing around a call: transforms, tracers and modes that want to see its operations."""

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode

from hybridattn.backends.cpu.recording import is_recording


def is_watched() -> bool:
    """Whether anything needs a call to pass through PyTorch's dispatcher. It errs towards yes."""
    return bool(
        torch.compiler.is_compiling()
        or (_C._len_torch_dispatch_stack() and not is_recording())
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or _C._autograd._profiler_enabled()
    )


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, under `torch.func.jvp` or in a dual level."""
    return forward_ad._current_level >= 0


def unfollowed_mode() -> str | None:
    """Names an active transform, tracer or mode, which would see other operations than stock code runs.

    `torch.compile`, the profiler, a default device and our own recorder are safe. Anything else is named.
    """
    if torch.compiler.is_exporting():
        return "torch.export"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if in_forward_mode():
        return "forward-mode differentiation"
    if torch.compiler.is_dynamo_compiling():
        return None
    if _C._is_tracing():
        return "torch.jit.trace"
    if _C._len_torch_dispatch_stack() and not is_recording():
        return type(_get_current_dispatch_mode()).__name__
    if _C._is_torch_function_mode_enabled():
        for mode in _get_current_function_mode_stack():
            if type(mode) is not DeviceContext:
                return type(mode).__name__
    return None
