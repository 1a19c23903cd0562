"""Moves one module to a subclass of its own class and back, which leaves other instances alone."""

import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType, MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class PatchedLayer:
    """The base of the mixins that go in front of a transformers class. It adds no parameter and no buffer."""

    stock_class: ClassVar[Any]
    mixin: ClassVar[type["PatchedLayer"]]

    @staticmethod
    def kind_of(module: Any) -> str | None:
        """What to call `module` in a report, or None if it is not this mixin's sort of layer."""
        raise NotImplementedError

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        """Why a layer of this sort cannot be patched at all."""
        raise NotImplementedError

    def obstacle(self) -> str | None:
        """Why the layer takes the stock path as it is now. Adapters and devices can change after patching."""
        raise NotImplementedError

    def on_patch(self) -> None:
        """Runs once the class is swapped."""

    def on_unpatch(self) -> None:
        """Runs before the class is swapped back."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one was made at run time.
        return _blank, (self.mixin, self.stock_class), self.__getstate__()


@cache
def _subclass(mixin: Any, stock: Any) -> Any:
    # The name stays, because transformers and accelerate look layers up by it.
    members = {"stock_class": stock, "mixin": mixin, "__module__": mixin.__module__}
    return type(stock.__name__, (mixin, stock), members)


def _blank(mixin: Any, stock: Any) -> Any:
    return object.__new__(_subclass(mixin, stock))


def install(module: Any, mixin: Any) -> None:
    _set_class(module, _subclass(mixin, module.__class__))
    module.on_patch()


def uninstall(module: Any) -> None:
    module.on_unpatch()
    _set_class(module, module.stock_class)


def _set_class(module: Any, new: Any) -> None:
    # accelerate keeps the bound forward under one of these names.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward:
            setattr(module, name, MethodType(new.forward, module))
    module.__class__ = new


def stock_type(module: nn.Module) -> type:
    """The class that `module` would have if it were not patched."""
    return vars(type(module)).get("stock_class", type(module))


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than accelerate's device hook has replaced this instance's forward."""
    own = module.__dict__
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def is_bypassable(module: nn.Module, weight: Tensor) -> bool:
    """Whether reading `weight` instead of calling its `module` skips nothing: no hook, no offloading."""
    return (
        type(weight) in (nn.Parameter, Tensor)
        and not weight.is_meta
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        and not has_own_forward(module)
    )


def weight_obstacle(name: str, module: Any, plain_class: type) -> str | None:
    """Why the kernels cannot work from this child's weight."""
    actual = stock_type(module)
    if actual is not plain_class:
        return f"{name} is a {actual.__module__}.{actual.__name__}, not a plain {plain_class.__name__}"
    weight = module.weight
    if not is_bypassable(module, weight):
        return f"{name} is offloaded, quantised, sharded or hooked"
    return tensor_obstacle(weight)


def tensor_obstacle(tensor: Tensor) -> str | None:
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"there are no kernels for device {tensor.device}"
    return None if tensor.dtype in KERNEL_DTYPES else f"there are no kernels for {tensor.dtype}"


def family_of(function: Any) -> str | None:
    """The transformers model folder that defines `function`, or None for anyone else's code."""
    package = inspect.unwrap(function).__module__.split(".")
    return package[2] if package[:2] == ["transformers", "models"] else None


def names_in(function: Any) -> set[str]:
    """The attributes, globals and keywords that `function` mentions."""
    return set(_names(inspect.unwrap(function).__code__))


def _names(constant: Any) -> Iterator[str]:
    if isinstance(constant, str) and constant.isidentifier():
        yield constant
    elif isinstance(constant, CodeType):
        yield from _names((constant.co_names, constant.co_consts))
    elif isinstance(constant, tuple):
        for member in constant:
            yield from _names(member)
