"""When a host may read a module's weights in place of calling it."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from hybridattn.mixers.convolution import CalledFilter, Filter
from hybridattn.ops.linear.api import linear

_PLAIN_TENSORS = (nn.Parameter, Tensor)


def hook_tables(module: Any) -> tuple[dict[int, Any], ...]:
    """Where the hooks of a call of `module` are kept: its own, and those of every module."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )


def has_hooks(module: Any) -> bool:
    return any(hook_tables(module))


def is_untouched(module: Any, own_class: type) -> bool:
    """Whether calling `module` would only run the forward of `own_class`: nothing wraps or hooks it."""
    return type(module) is own_class and not has_hooks(module) and "forward" not in module.__dict__


def is_plain(module: Any, own_class: type) -> bool:
    """Whether `module` is untouched, and its weight neither quantised nor sharded."""
    return is_untouched(module, own_class) and type(module.weight) in _PLAIN_TENSORS


def project(module: Any, x: Tensor) -> Tensor:
    """`module(x)`, on the projection kernel where the module is a plain `nn.Linear`."""
    return linear(x, module.weight, module.bias) if is_plain(module, nn.Linear) else module(x)


def filter_of(conv: Any, taps: int) -> Filter | CalledFilter:
    """A depthwise `nn.Conv1d`, or whatever has taken its place, as the delta mixer applies it."""
    if is_plain(conv, nn.Conv1d):
        return Filter(conv.weight.squeeze(1), conv.bias)
    return CalledFilter(conv, taps)
