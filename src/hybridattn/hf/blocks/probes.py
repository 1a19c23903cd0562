"""Finds out what a module computes by running its class's forward on small stand-ins for its parts.

A probe comes on top of a look at the code: it is transformers' own, and reads no setting that we do not know.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from hybridattn.hf.source import family_of, names_in


def parts_of(module: Any) -> set[str]:
    return {*module._modules, *module._parameters, *module._buffers}


def reads_only(module: Any, settings: frozenset[str], method: str = "forward") -> bool:
    """Whether the method, with those that it calls, is transformers' own and reads only `settings`."""
    kind = type(module)
    if family_of(getattr(kind, method)) is None:
        return False
    names = names_in(getattr(kind, method))
    names = names.union(*(names_in(getattr(kind, name)) for name in names if name in vars(kind)))
    return names & vars(module).keys() <= settings and "super" not in names


def stand_in(module: Any, **parts: Any) -> Any:
    """An object of the module's class with its settings, whose weights and children are `parts`."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters={}, _buffers={}, _modules={}, **parts)
    return twin


@contextmanager
def probing() -> Iterator[Callable[..., Tensor]]:
    """Sets aside the caller's modes, and gives a maker of random tensors that leaves their seed alone."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        generator = torch.Generator().manual_seed(0)
        yield lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def at_every_scale(random: Callable[..., Tensor], width: int) -> Tensor:
    """[1,8,width] inputs from 1e-4 to 1e3, which show an epsilon or a clamp."""
    return random(1, 8, width) * torch.logspace(-4, 3, 8, dtype=torch.float32, device="cpu")[:, None]


def result_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function's result, or None if it cannot run on stand-ins, which makes it an unknown variant."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def agree(found: Any, expected: Tensor) -> bool:
    """Whether each row of `found` is that of `expected`, up to float32's rounding."""
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
