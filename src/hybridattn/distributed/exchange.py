"""All communication between ranks: a check that they agree on a call, and a differentiable all-gather."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

Group = dist.ProcessGroup | None


def rank_in(group: Group) -> int:
    if not dist.is_initialized():
        raise RuntimeError(
            "hybridattn.distributed needs a process group: start the program with torchrun "
            "and call torch.distributed.init_process_group()"
        )
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")
    return rank


class Call:
    """One collective call. It checks that ranks agree, since otherwise they would hang or swap garbage."""

    def __init__(self, name: str, group: Group) -> None:
        self.name = name
        self.group = group
        self.rank = rank_in(group)
        self.ranks = dist.get_world_size(group)
        self.token_counts: list[int] = []  # Of every rank, once they have agreed.
        self._tokens: int | None = None
        self._facts = {"the function": name}
        self._inputs: list[Tensor] = []
        self._devices: dict[str, torch.device] = {}  # of the stated tensors, by type

    @contextmanager
    def agreement(self) -> Iterator[None]:
        """Raises on every rank if the block raises on any, or if ranks state different facts in it."""
        try:
            yield
        except Exception as error:
            self._facts = {"error": f"{type(error).__name__}: {error}"}
            self._compare()
            raise
        self._compare()

    def sharded(self, **tensors: Any) -> None:
        """Declares tensors [B,T,...], or pairs of them, whose T may differ between ranks."""
        for name, value in tensors.items():
            parts = value if isinstance(value, tuple | list) else [value]
            for part in parts:
                if not isinstance(part, Tensor) or part.ndim < 3:
                    raise TypeError(f"{name} must be a tensor of shape [B,T,...], not {_summary(part)}")
                if self._tokens not in (None, part.shape[1]):
                    raise ValueError(f"{name} has {part.shape[1]} tokens, but the shard has {self._tokens}")
                self._tokens = part.shape[1]
            self._facts[name] = " and ".join(self._describe(part, token_axis=1) for part in parts)

    def replicated(self, **arguments: Any) -> None:
        """Declares arguments that every rank must share. Float tensors are compared by shape alone."""
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                listed = "" if value.is_floating_point() else f" {value.tolist()}"
                self._facts[name] = self._describe(value) + listed
            else:
                self._facts[name] = repr(value)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked on a new first axis."""
        # A rank whose message needs no gradient must still join the backward pass's collective.
        return _AllGather.apply(self.group, tensor, *self._inputs)

    def concatenate(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> Tensor:
        """Every rank's `tensor`, joined on an `axis` along which they have the given `sizes`."""
        padding = (0, 0) * (tensor.ndim - 1 - axis) + (0, max(sizes) - tensor.shape[axis])
        parts = self.gather(torch.nn.functional.pad(tensor, padding)).unbind()
        return torch.cat([part.narrow(axis, 0, size) for part, size in zip(parts, sizes)], axis)

    def _describe(self, tensor: Tensor, token_axis: int | None = None) -> str:
        self._devices.setdefault(tensor.device.type, tensor.device)
        learned = tensor.requires_grad and torch.is_grad_enabled()
        if learned:
            self._inputs.append(tensor)
        shape = ", ".join("T" if axis == token_axis else str(size) for axis, size in enumerate(tensor.shape))
        return f"{tensor.dtype} [{shape}] on {tensor.device.type}" + " with a gradient" * learned

    def _header_device(self) -> torch.device:
        """The CPU if the group can send from it. A plain `init_process_group()` on GPUs gives "cuda:nccl"."""
        types = [pair.partition(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        chosen = "cpu" if "cpu" in types else types[0]
        return self._devices.get(chosen, torch.device(chosen))

    def _compare(self) -> None:
        digest = hashlib.sha256(repr(self._facts).encode()).digest()
        header = torch.tensor([self._tokens or 0, int.from_bytes(digest[:7])], device=self._header_device())
        self.token_counts, digests = _all_gather(header, self.group).T.tolist()
        if len(set(digests)) == 1:
            return
        facts: list[Any] = [None] * self.ranks
        dist.all_gather_object(facts, self._facts, self.group)
        if "error" in self._facts:
            return
        for rank, theirs in enumerate(facts):
            if "error" in theirs:
                raise RuntimeError(f"{self.name} failed on rank {rank} with {theirs['error']}")
        rank, theirs = next((rank, theirs) for rank, theirs in enumerate(facts) if theirs != facts[0])
        name = next(name for name in facts[0] | theirs if facts[0].get(name) != theirs.get(name))
        raise ValueError(
            f"ranks disagree on {name}: rank 0 has {facts[0].get(name)}, "
            f"but rank {rank} has {theirs.get(name)}"
        )


def depend_on(result: Tensor, *gathered: Tensor) -> Tensor:
    """Makes a backward pass through `result` reach these gathers, even on a rank that read none of them."""
    return _DependOn.apply(result, *gathered) if any(x.requires_grad for x in gathered) else result


def _summary(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _all_gather(tensor: Tensor, group: Group) -> Tensor:
    gathered = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    if tensor.numel():
        dist.all_gather(list(gathered), tensor.contiguous(), group)
    return gathered


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, tensor: Tensor, *_inputs: Tensor) -> Tensor:
        ctx.group = group
        return _all_gather(tensor, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A reduce-scatter would leave the order and the precision of the sum to the library.
        received = grad.new_empty(grad.shape)
        if grad.numel():
            dist.all_to_all_single(received, grad.contiguous(), group=ctx.group)
        return (
            None,
            received.sum(0) if ctx.needs_input_grad[1] else None,
            *[None] * (len(ctx.needs_input_grad) - 2),
        )


class _DependOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *_gathered: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
