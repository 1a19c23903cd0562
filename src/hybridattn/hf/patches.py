"""How one module is patched: a method of its `Patch` becomes that instance's `forward`.

The module keeps its class, its weights and its config, so whatever looks for exactly `nn.Linear`, or swaps
the class itself, finds what it expects. A patch holds its module weakly, so that dropping a model frees it.
"""

import copy
import inspect
import operator
import warnings
import weakref
from functools import cache
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from hybridattn.hf.allowed import weights_obstacle
from hybridattn.mixers.modules import has_hooks
from hybridattn.ops.common.modes import unfollowed_mode

_KEY = "_hybridattn_patch"
# Copies of a module must not run on the original's weights. Python and PyTorch look these up on the instance.
_COPIERS = {
    "__reduce_ex__": "_reduce",
    "__deepcopy__": "_deepcopy",
    "_replicate_for_data_parallel": "_replicate",
}
REPLACED_FORWARD = "something else has replaced its forward"


class Patch:
    """The base of every kind of patch. A kind says what it recognises, how to run it, and when not to.

    Its methods are given the module. Keep no reference to that, and nothing that `copy.deepcopy` refuses.
    """

    # Whether the user hears of it when this kind runs as stock.
    tells: ClassVar[bool] = False
    # False if, in making the patch, a probe has found that the module computes something else after all.
    fits = True

    @staticmethod
    def kind_of(module: Any) -> str | None:
        """What to call `module` in a report, or None if it is not of this kind."""
        raise NotImplementedError

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        """Why a module of this kind cannot be patched at all."""
        return None

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.kind = self.kind_of(module)
        self.stock_forward = type(module).forward
        self.told: set[str] = set()  # `patch` shares one set among a model's patches

    def obstacle(self, module: Any) -> str | None:
        """Why stock must run now. It is asked on every call, because a model can change after `patch`."""
        return None

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    def why_stock(self, module: Any) -> str | None:
        if type(module).forward is not self.stock_forward:
            return REPLACED_FORWARD
        mode = unfollowed_mode()
        return self.obstacle(module) if mode is None else f"{mode} is active"

    def status(self, module: Any) -> str | None:
        """`why_stock` for a report, which has no inputs to look at but may take its time."""
        return self.why_stock(module) or weights_obstacle(module)

    def tell(self, reason: str) -> None:
        if self.tells and not torch.compiler.is_compiling() and reason not in self.told:
            self.told.add(reason)
            warnings.warn(f"hybridattn: this {self.kind} layer runs as stock, because {reason}", stacklevel=2)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError(
                "this patched forward has outlived its module; keep the module, and call that"
            )
        reason = self.why_stock(module)
        if reason is None:
            return self.forward(module, *args, **kwargs)
        if self.stock_forward is not None:
            self.tell(reason)
        return self.stock(module, *args, **kwargs)

    def attach(self, attributes: dict[str, Any]) -> None:
        """Puts the patch in the path of a call. `attributes` is a module's `__dict__`."""
        attributes[_forward_name(attributes)] = MethodType(_entry(self.stock_forward), self)

    def detach(self, attributes: dict[str, Any]) -> None:
        module: Any = self.module()
        if _owner(attributes.get("forward")) is self:
            del attributes["forward"]
        if _owner(attributes.get("_old_forward")) is self:
            attributes["_old_forward"] = MethodType(type(module).forward, module)

    def _claim(self, attributes: dict[str, Any]) -> None:
        attributes[_KEY] = self
        attributes.update({name: getattr(self, method) for name, method in _COPIERS.items()})

    def _release(self, attributes: dict[str, Any]) -> None:
        self.detach(attributes)
        for name in (_KEY, *_COPIERS):
            del attributes[name]

    def _for(self, module: Any, settings: dict[str, Any]) -> "Patch":
        twin = object.__new__(type(self))
        vars(twin).update(settings, module=weakref.ref(module))
        return twin

    def _reduce(self, protocol: int) -> Any:
        """Pickles the stock module, which `blank` patches again."""
        from hybridattn.hf.pickles import blank

        module: Any = self.module()
        state = {name: copy.copy(x) if "hooks" in name else x for name, x in module.__getstate__().items()}
        self._release(state)
        return blank, (type(module),), state

    def _deepcopy(self, memo: dict[int, Any]) -> Any:
        module: Any = self.module()
        if hasattr(type(module), "__deepcopy__"):
            return type(module).__deepcopy__(module, memo)
        twin = memo[id(module)] = object.__new__(type(module))
        twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        module = copy.deepcopy(self.module(), memo)
        if id(self) not in memo:  # Copying the module may have copied its patch.
            memo[id(self)] = self._for(module, {})
            settings = {name: x for name, x in vars(self).items() if name != "module"}
            vars(memo[id(self)]).update(copy.deepcopy(settings, memo))
        return memo[id(self)]

    def __reduce__(self) -> Any:
        # Only a patch inside someone's wrapper gets here. It loads as its module, with the stock forward.
        return operator.getitem, ((self.module(),), 0)

    def _replicate(self) -> Any:
        module: Any = self.module()
        replica = type(module)._replicate_for_data_parallel(module)
        twin = self._for(replica, vars(self))
        vars(replica).update(
            {name: MethodType(x.__func__, twin) for name, x in vars(replica).items() if _owner(x) is self}
        )
        twin._claim(vars(replica))
        return replica


@cache
def _entry(stock_forward: Any) -> Any:
    """The function that a patched `forward` binds to its patch.

    It is a method, so that `torch.compile` shares one graph among equal layers. Wrappers take such a method
    apart, and bind its function to the module.
    """

    def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch = owner if isinstance(owner, Patch) else patch_of(owner)
        return type(owner).forward(owner, *args, **kwargs) if patch is None else patch(*args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(stock_forward)
    return forward


def _owner(forward: Any) -> Any:
    return getattr(forward, "__self__", None)


def patch_of(module: nn.Module) -> Any:
    """The module's patch, or None."""
    return module.__dict__.get(_KEY)


def install(module: nn.Module, kind: type[Patch]) -> bool:
    """Returns whether the patch fits the module, which is otherwise left as it is."""
    patch = kind(module)
    if patch.fits:
        patch.attach(vars(module))
        patch._claim(vars(module))
    return patch.fits


def uninstall(module: nn.Module) -> None:
    patch = patch_of(module)
    patch._release(vars(module))
    patch.stock_forward = None  # A wrapper that was added since still calls it.


def _forward_name(attributes: dict[str, Any]) -> str:
    # accelerate's wrapper, which moves inputs and weights between devices, calls what is under this name.
    return "_old_forward" if "_hf_hook" in attributes and "_old_forward" in attributes else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than a patch or accelerate has replaced this instance's forward."""
    attributes = module.__dict__
    forward, patch = attributes.get("forward"), attributes.get(_KEY, _KEY)
    if forward is None or _owner(forward) is patch:
        return False
    forward = attributes[_forward_name(attributes)]
    return not (_owner(forward) is patch or getattr(forward, "__func__", None) is type(module).forward)


def is_bypassable(module: nn.Module) -> bool:
    """Whether doing `module`'s work without calling it skips no hook and no wrapper.

    An offloaded module passes, so also check that its weights are on the inputs' device.
    """
    return not (has_hooks(module) or has_own_forward(module))
