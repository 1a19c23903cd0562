"""Registers kernels as `torch.ops.hybridattn.*`, and routes each call to a back end."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache, wraps
from importlib import import_module
from itertools import compress
from operator import attrgetter
from typing import Any, Generic, Literal, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from hybridattn.backends import records
from hybridattn.backends.cpu.pages import prefer_huge_pages
from hybridattn.backends.cpu.recording import LOGS, is_recording, log
from hybridattn.backends.interrupts import uninterrupted
from hybridattn.backends.triton.support import require_support
from hybridattn.ops.common.modes import in_forward_mode, is_watched
from hybridattn.ops.common.overlap import copy_inputs, copy_overlapping_inputs, reaches_inputs

Backend = Literal["cpu", "triton", "reference"]

Call = TypeVar("Call", bound=tuple[Any, ...])
Results = TypeVar("Results", bound=tuple[Any, ...])
Planner = TypeVar("Planner", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("hybridattn", "DEF")
_NOT_TENSORS = frozenset([type(None), int, float, bool])
_PLAIN_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_PLANS_KEPT = 256


class ValueCheck(NamedTuple):
    """A look inside a call's index tensors, as a recording holds it."""

    function: Callable[[Any], None]
    call: Any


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
            require_support(tensor.device)
            return "triton"
        raise ValueError(f"no backend has kernels for device {tensor.device}; use a CPU or a CUDA GPU")
    if backend not in ("cpu", "triton"):
        raise ValueError(f"backend must be 'cpu', 'triton', 'reference' or None, not {backend!r}")
    if tensor.dtype is torch.float64:
        raise TypeError(f"backend {backend!r} has no float64 kernels; use backend='reference'")
    if backend == "cpu" and not tensor.is_cpu:
        raise ValueError(f"backend 'cpu' needs CPU tensors, not {tensor.device}")
    if backend == "triton" and not (tensor.is_cuda or tensor.is_meta or triton_takes_cpu_tensors()):
        raise ValueError(f"backend 'triton' needs CUDA tensors or TRITON_INTERPRET=1, not {tensor.device}")
    if tensor.is_cuda:
        require_support(tensor.device)
    return backend


def planned(planner: Planner) -> Planner:
    """Remembers a function of dtypes, widths and options. No length may be among its arguments."""
    remembered = lru_cache(_PLANS_KEPT, typed=True)(planner)

    @wraps(planner)
    def plan(*key: Any) -> Any:
        if torch.compiler.is_compiling():
            return planner(*key)
        try:
            return remembered(*key)
        except TypeError:  # An unfit option may have no hash. The planner says what is wrong with it.
            pass
        return planner(*key)

    return cast(Planner, plan)


@cache
def _launcher(module: str, name: str) -> Callable[..., Any]:
    return getattr(uninterrupted(import_module, f"hybridattn.ops.{module}"), name)


def _are_plain(tensors: list[Any]) -> bool:
    """Whether the dispatcher would do nothing but pass these on. They share one device."""
    return _PLAIN_TENSORS.issuperset(map(type, tensors)) and not (
        tensors[0].is_meta
        or any(map(Tensor.is_neg, tensors))
        or (torch._C._current_graph_task_id() >= 0 and _has_symbolic_gradient(tensors))
    )


def _has_symbolic_gradient(tensors: list[Tensor]) -> bool:
    """A backward pass may carry a batch of gradients as one tensor, or zeros that have no memory."""
    is_batch = torch._C._functorch.is_legacy_batchedtensor
    return any(map(is_batch, tensors)) or any(map(Tensor._is_zerotensor, tensors))


class Operator(Generic[Call, Results]):
    """One op on every back end. It takes a record of arguments, and returns a record of tensors.

    Args:
        module: where the function called `name` lives, with `{}` for the back end. The reference takes the
            call and returns the results' tensors. A launcher takes the call and the results, and fills them.
        allocate: makes the results for a call.
        check_values: looks inside a call's index tensors. So it runs for CPU tensors only, and inside the
            op, where `torch.compile` does not trace it.
        gradient: takes `(backend, call, results, the results' gradients)`, and returns the gradients of the
            call's leaves by name. `results` is None unless `keeps_results`.
        has_byproducts: whether the results after the first are made only for `gradient`, which gets them and
            not the first. They have no gradients.
        makes_zeros: whether a result that was not used has zeros for its gradient, and not None.
        forgets: leaves that `gradient` does not read. They are not kept, and reach it as None.
        twice_differentiable: whether the reference stands in for `gradient` under `create_graph`.
        writes: the leaf that is written in place.
    """

    def __init__(
        self,
        name: str,
        call: type[Call],
        results: type[Results],
        *,
        module: str,
        allocate: Callable[[Call], Results],
        check_values: Callable[[Call], None] | None = None,
        gradient: Callable[[Backend, Call, Any, Results], Mapping[str, Tensor | None]] | None = None,
        keeps_results: bool = False,
        has_byproducts: bool = False,
        makes_zeros: bool = True,
        forgets: Collection[str] = (),
        twice_differentiable: bool = False,
        writes: str | None = None,
    ) -> None:
        self.name = name
        self._call_type, self._results_type = call, cast(Any, results)
        self._module, self._allocate, self._check_values = module, allocate, check_values
        self._gradient, self._keeps_results = gradient, keeps_results or has_byproducts
        self._has_byproducts, self._makes_zeros = has_byproducts, makes_zeros and not has_byproducts
        self._twice_differentiable = twice_differentiable
        self._launchers: dict[str, Callable[[Call, Results], None]] = {}
        self._fields, self._leaves = records.fields_of(call), list(records.leaves_of(call))
        self._positions = records.by_name(self._leaves)
        self._is_flat = all(field.members is None for field in self._fields)
        self._forgotten = [self._positions[name] for name in forgets]
        self._written = None if writes is None else self._leaves[self._positions[writes]]
        self._read_leaves = records.leaf_reader(call)
        if self._written is not None:
            self._read_written = attrgetter(".".join(self._written.path))
        self._register()

    def _register(self) -> None:
        parameters = [
            f"{leaf.kind.__name__}{'(a!)' * (leaf is self._written)}"
            f"{'?' * (leaf.optional and leaf.kind is Tensor)} {leaf.full_name}"
            for leaf in self._leaves
        ]
        returns = ", ".join(["Tensor"] * len(self._results_type._fields))
        _LIBRARY.define(f"{self.name}({', '.join(parameters)}, str backend) -> ({returns})")
        _LIBRARY.impl(self.name, self._run_dispatched, "CompositeExplicitAutograd")
        self._op = getattr(torch.ops.hybridattn, self.name).default
        torch.library.register_fake(self._op, self._run_fake, lib=_LIBRARY)
        if self._written is None:
            torch.library.register_autograd(self._op, self._backward, setup_context=self._save, lib=_LIBRARY)
            torch.library.register_vmap(self._op, self._run_batched, lib=_LIBRARY)

    def __call__(self, backend: Backend, call: Call) -> Results:
        if backend == "reference":
            return self._run_reference(call)
        if not is_watched():
            tensors = [x for x in self._read_leaves(call) if type(x) not in _NOT_TENSORS]
            if _are_plain(tensors):  # The dispatcher would cost more than a small decode step.
                if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)):
                    return self._run(backend, call, tensors)
                if self._written is None:
                    leaves = call if self._is_flat else records.flatten(self._fields, call)
                    return self._as_results(_apply_directly((self, call, tensors), *leaves, backend))
        args = *records.flatten(self._fields, call), backend
        if self._written is not None:
            return self._as_results(self._write(call, args))
        if in_forward_mode():
            return self._run_reference(call)  # Kernels carry no tangents.
        if torch._C._are_functorch_transforms_active():
            return self._as_results(_Transformed.apply(self, *args))
        return self._as_results(self._op(*args))

    def _run(self, backend: str, call: Call, tensors: list[Tensor]) -> Results:
        self._check(call, tensors)
        if self._written is not None:
            written = self._read_written(call)
            if reaches_inputs(written, tensors):
                call = copy_overlapping_inputs(call, self._written)
        results = self._allocate(call)
        if backend == "cpu":
            prefer_huge_pages(results)
        if backend not in self._launchers:
            self._launchers[backend] = _launcher(self._module.format(backend), self.name)
        if self._written is not None:  # First, so that an interrupt cannot hide a write.
            torch._C._increment_version((written,))
        self._launchers[backend](call, results)
        return results

    def _run_reference(self, call: Call) -> Results:
        self._check(call, [x for x in records.flatten(self._fields, call) if isinstance(x, Tensor)])
        if self._written is not None:
            call = copy_inputs(call, self._written)
        references = import_module(f"hybridattn.ops.{self._module.split('.')[0]}.reference")
        if not hasattr(references, self.name):
            raise RuntimeError(f"{self.name} has no forward-mode derivative")
        return self._as_results(getattr(references, self.name)(call))

    def _check(self, call: Call, tensors: list[Tensor]) -> None:
        if self._check_values is None or not tensors[0].is_cpu:
            return
        if LOGS and not torch.compiler.is_compiling() and is_recording():
            log(ValueCheck(self._check_values, call))
            with _disable_current_modes():  # A tape takes the check whole, and not its operations.
                self._check_values(call)
        else:
            self._check_values(call)

    def _write(self, call: Call, args: tuple[Any, ...]) -> Any:
        assert self._written is not None
        if in_forward_mode() or torch._C._are_functorch_transforms_active():
            raise RuntimeError(f"{self.name} writes in place, so it cannot run under a function transform")
        if not torch.is_grad_enabled():
            return self._op(*args)
        with torch.no_grad():
            result = self._op(*args)
        sources = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        if not sources:
            return result
        marked = _NoGradient.apply(self._written.of(call) if result is None else result, self.name, *sources)
        return None if result is None else marked

    def _as_results(self, returned: Any) -> Results:
        tensors = () if returned is None else (returned,) if isinstance(returned, Tensor) else returned
        return self._results_type(*tensors)

    # PyTorch calls the rest with the leaves in order, followed by the back end.

    def _run_dispatched(self, *args: Any) -> Any:
        call = records.rebuild(self._call_type, iter(args))
        return _as_returned(self._run(args[-1], call, [x for x in args if isinstance(x, Tensor)]))

    def _run_fake(self, *args: Any) -> Any:
        return _as_returned(self._allocate(records.rebuild(self._call_type, iter(args))))

    def _run_batched(self, batch: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """`vmap` runs the kernel once for each member of its batch."""
        members = [
            self._as_results(
                self._op(*(x if axis is None else x.select(axis, n) for x, axis in zip(args, axes)))
            )
            for n in range(batch.batch_size)
        ]
        stacked = tuple(map(torch.stack, zip(*members)))
        return _as_returned(stacked), _as_returned((0,) * len(stacked))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = [*inputs, *(self._as_results(output) if self._keeps_results else ())]
        if self._has_byproducts:
            values[len(inputs)] = None
            ctx.mark_non_differentiable(*output[1:])
        if not self._makes_zeros:
            ctx.set_materialize_grads(False)
        for position in self._forgotten:
            values[position] = None
        ctx.values = [Tensor if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*[value for value in values if isinstance(value, Tensor)])

    def _backward(self, ctx: Any, *result_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if self._gradient is None:
            raise RuntimeError(f"hybridattn ops have no second derivative (reached {self.name})")
        saved, count = iter(ctx.saved_tensors), len(self._leaves)
        values = [next(saved) if value is Tensor else value for value in ctx.values]
        args, backend = values[:count], values[count]
        call = (
            cast(Any, self._call_type)(*args)
            if self._is_flat
            else records.rebuild(self._call_type, iter(args))
        )
        results = self._as_results(values[count + 1 :]) if self._keeps_results else None
        gradients: list[Tensor | None] = [None] * (count + 1)
        needed = ctx.needs_input_grad[-len(gradients) :]
        if result_gradients[0] is None and result_gradients[-1] is None:
            return tuple(gradients)
        if self._twice_differentiable and torch.is_grad_enabled():
            return self._differentiate_reference([*args, backend], needed, result_gradients)
        for name, gradient in self._gradient(
            backend, call, results, self._as_results(result_gradients)
        ).items():
            if needed[self._positions[name]]:
                gradients[self._positions[name]] = gradient
        return tuple(gradients)

    def _differentiate_reference(
        self, args: list[Any], needed: Sequence[bool], result_gradients: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        # One argument may have been computed from another. As views, each gets only its own gradient.
        args = [x.view_as(x) if wanted else x for x, wanted in zip(args, needed)]
        results = self._run_reference(records.rebuild(self._call_type, iter(args)))
        outputs, seeds = zip(*[pair for pair in zip(results, result_gradients) if pair[0].requires_grad])
        sources = list(compress(args, needed))
        found = iter(torch.autograd.grad(outputs, sources, seeds, create_graph=True))
        return tuple(next(found) if wanted else None for wanted in needed)


def _as_returned(results: tuple[Any, ...]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


class _Direct(torch.autograd.Function):
    """An op's gradient in a plain eager call, without the dispatcher's layers of Python."""

    @staticmethod
    def forward(ctx: Any, launch: tuple[Operator[Any, Any], Any, list[Tensor]], *args: Any) -> Any:
        ctx.operator, call, tensors = launch
        returned = _as_returned(ctx.operator._run(args[-1], call, tensors))
        ctx.operator._save(ctx, args, returned)
        return returned

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.operator._backward(ctx, *result_gradients)


# `Function.apply` would first look through every argument for the leftovers of a transform.
_apply_directly = super(torch.autograd.Function, _Direct).apply


class _Transformed(torch.autograd.Function):
    """An op's gradient in the form that `torch.func` needs, which `register_autograd` does not give."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Operator[Any, Any], *args: Any) -> Any:
        return operator._op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.operator = inputs[0]
        ctx.operator._save(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.operator._backward(ctx, *result_gradients)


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
