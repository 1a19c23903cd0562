"""TRANSITION. Registers kernels as `torch.ops.hybridattn.*`, and routes each call to a back end."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from hybridattn.backends.cpu.pages import prefer_huge_pages

Backend = Literal["cpu", "triton", "reference"]

_LIBRARY = torch.library.Library("hybridattn", "FRAGMENT")


def triton_takes_cpu_tensors() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def choose_backend(backend: Backend | None, tensor: Tensor) -> Backend:
    """Returns the back end that serves `tensor`, or raises if the named one cannot."""
    if backend == "reference" or (backend is None and tensor.dtype is torch.float64):
        return "reference"
    if backend is None:
        if tensor.is_cpu or tensor.is_meta:
            return "cpu"
        if tensor.is_cuda:
            return "triton"
        raise ValueError(f"no backend has kernels for device {tensor.device}; use a CPU or a CUDA GPU")
    if backend not in ("cpu", "triton"):
        raise ValueError(f"backend must be 'cpu', 'triton', 'reference' or None, not {backend!r}")
    if tensor.dtype is torch.float64:
        raise TypeError(f"backend {backend!r} has no float64 kernels; use backend='reference'")
    if backend == "cpu" and not tensor.is_cpu:
        raise ValueError(f"backend 'cpu' needs CPU tensors, not {tensor.device}")
    if backend == "triton" and not (tensor.is_cuda or triton_takes_cpu_tensors()):
        raise ValueError(f"backend 'triton' needs CUDA tensors or TRITON_INTERPRET=1, not {tensor.device}")
    return backend


@cache
def _find(module: str, backend: str, name: str) -> Callable[..., Any]:
    return getattr(import_module("hybridattn.ops." + module.format(backend)), name)


class Operator:
    """One op on every back end.

    `module` names where the function called `name` lives, with `{}` for the back end. The reference takes
    the op's arguments and returns its results. A launcher takes the arguments followed by the results,
    which `allocate` makes from the arguments, and fills them.

    `check_values` takes the arguments too. It looks inside index tensors, so it runs for CPU tensors only,
    and inside the op, where `torch.compile` does not trace it.

    `gradient(run, arguments, results, *result_gradients)` returns the gradients of the leading arguments;
    `run(op, *arguments)` calls another op on the same back end. `results` is empty unless `keeps_results`.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        *,
        results: int,
        module: str,
        allocate: Callable[..., tuple[Tensor, ...]],
        check_values: Callable[..., None] | None = None,
        gradient: Callable[..., Sequence[Tensor | None]] | None = None,
        keeps_results: bool = False,
    ) -> None:
        self.name = name
        self._module = module
        self._allocate = allocate
        self._check_values = check_values
        self._gradient = gradient
        self._keeps_results = keeps_results
        self._written = next((i for i, text in enumerate(arguments.split(",")) if "!" in text), None)
        _LIBRARY.define(f"{name}({arguments}, str backend) -> ({', '.join(['Tensor'] * results)})")
        _LIBRARY.impl(name, self._run_kernel, "CompositeExplicitAutograd")
        self._op = getattr(torch.ops.hybridattn, name).default
        self._dispatch = self._op._op  # without the Python wrapper that only tracing needs
        torch.library.register_fake(self._op, lambda *args: _unpack(allocate(*args[:-1])), lib=_LIBRARY)
        if self._written is None:
            torch.library.register_autograd(self._op, self._backward, setup_context=self._save, lib=_LIBRARY)

    def __call__(self, backend: Backend, *args: Any) -> Any:
        if backend == "reference":
            self._check(args)
            return _find(self._module, backend, self.name)(*args)
        compiling = torch.compiler.is_compiling()
        if not compiling and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            # Passing through the autograd kernel would cost more than a small decode step.
            with torch._C._AutoDispatchBelowAutograd():
                return self._dispatch(*args, backend)
        if self._written is None or not torch.is_grad_enabled():
            return self._op(*args, backend)
        with torch.no_grad():
            result = self._op(*args, backend)
        sources = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        if not sources:
            return result
        if result is None:
            return _NoGradient.apply(args[self._written], self.name, *sources)
        return _NoGradient.apply(result, self.name, *sources)

    def _check(self, args: Sequence[Any]) -> None:
        if self._check_values is not None and args[1 if args[0] is None else 0].is_cpu:
            self._check_values(*args)

    def _run_kernel(self, *call: Any) -> Any:
        *args, backend = call
        self._check(args)
        results = self._allocate(*args)
        if backend == "cpu":
            prefer_huge_pages(results)
        _find(self._module, backend, self.name)(*args, *results)
        if self._written is not None:
            torch._C._increment_version((args[self._written],))
        return _unpack(results)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.arguments = [Tensor if isinstance(value, Tensor) else value for value in inputs]
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        ctx.save_for_backward(*tensors, *(output if self._keeps_results else ()))

    def _backward(self, ctx: Any, *result_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if self._gradient is None:
            raise RuntimeError(f"hybridattn ops have no second derivative (reached {self.name})")
        saved = iter(ctx.saved_tensors)
        *args, backend = (next(saved) if value is Tensor else value for value in ctx.arguments)
        gradients = self._gradient(lambda op, *rest: op(backend, *rest), args, list(saved), *result_gradients)
        padded = [*gradients, *[None] * len(ctx.arguments)]
        return tuple(gradient if needed else None for gradient, needed in zip(padded, ctx.needs_input_grad))


def _unpack(results: tuple[Tensor, ...]) -> Any:
    return results if len(results) > 1 else results[0] if results else None


class _NoGradient(torch.autograd.Function):
    """Makes `backward()` through an in-place op fail, where it would otherwise drop gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.op_name = name
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(f"{ctx.op_name} writes in place and has no gradient; train without a cache")
