"""The matrix of a wrapped projection, for the absorbed form of MLA, which cannot call a module.

An adapter, a quantiser or an offloader may keep its numbers in any form, and may change them unseen: writing
to `.data` bumps no version. So the module is only ever *called*. Its matrix is its output for the identity,
and is accepted only if it also predicts the output for other rows. It is reused while the module's output for
one fixed row keeps the same bits. A change too small to flip one of those bits is below the module's own
rounding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridattn.mixers.modules import has_hooks

# The most by which the matrix may miss the module, as a share of the result, for each dtype of activations.
# A few roundings pass; activations that are quantised to 8 bits do not.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
_TRIALS = 4


class _Derived(NamedTuple):
    probe: Tensor  # [1,1,1,R]
    answer: Tensor
    matrix: Tensor | None


class DerivedMatrix:
    """Holds at most one derived copy. Copies and pickles of it start empty."""

    def __init__(self) -> None:
        self._derived: _Derived | None = None
        self._stateful: int | None = None  # the id of a module that remembers its inputs

    def __reduce__(self) -> Any:
        return DerivedMatrix, ()

    def of(self, module: nn.Module, rows: Tensor) -> Tensor | None:
        """The [O,R] matrix by which `module` multiplies `rows` [N,S,R] now, or None where none is right."""
        if torch.compiler.is_compiling() or (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None  # Neither can compare values.
        if not rows.numel() or self._stateful == id(module) or _calls_are_noticed(module):
            return None
        # Autocast would keep its casts of the weights, made here without gradients, for the calls with them.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            matrix = self._current(module, rows)
        finally:
            torch.set_autocast_cache_enabled(caching)
        if (
            matrix is not None
            and torch.is_grad_enabled()
            and any(x.requires_grad for x in module.parameters())
        ):
            return answer_to_identity(module, rows)  # Gradients reach the module through this one.
        return matrix

    def unchanged(self, module: nn.Module, like: Tensor) -> Tensor | None:
        """The matrix that `of` last derived, if it is still right for rows of this dtype and device."""
        known = self._derived
        if known is None or (known.probe.dtype, known.probe.device) != (like.dtype, like.device):
            return None
        return None if _calls_are_noticed(module) or not _answers_as_before(module, known) else known.matrix

    @torch.no_grad()
    def _current(self, module: nn.Module, rows: Tensor) -> Tensor | None:
        known = self._derived
        if known is not None and _alike(known.probe, rows) and _answers_as_before(module, known):
            return known.matrix
        self._derived = known = None  # so that two copies never exist
        if _remembers_inputs(module, rows[:1, None, -1:]):
            self._stateful = id(module)
            return None
        # An inference tensor could not be used in a later call with gradients.
        with torch.inference_mode(False), torch.no_grad():
            self._derived = known = _derive(module, rows)
        return known.matrix


def _answers_as_before(module: nn.Module, known: _Derived) -> bool:
    answer = module(known.probe)
    return _alike(answer, known.answer) and torch.equal(answer, known.answer)


def _calls_are_noticed(module: nn.Module) -> bool:
    """Whether a hook would see rows that are not the model's, or dropout would draw numbers for them."""
    pending = [module]
    for part in pending:
        if has_hooks(part):
            return True
        if part.training and isinstance(part, nn.modules.dropout._DropoutNd) and part.p > 0:
            return True
        pending += filter(lambda child: child is not None, part._modules.values())  # type: ignore[arg-type]
    return False


def _remembers_inputs(module: nn.Module, row: Tensor) -> bool:
    """Whether calling `module` changes a buffer, as a quantiser's observer does. It is shown a real row."""
    before = [x.clone() for x in _statistics(module, row)]
    module(row)
    after = _statistics(module, row)
    return len(before) != len(after) or not all(map(torch.equal, before, after)) or _observes(module)


def _statistics(module: nn.Module, row: Tensor) -> list[Tensor]:
    return [x for x in module.buffers() if type(x) is Tensor and not x.is_meta and x.numel() <= row.numel()]


def _observes(module: nn.Module) -> bool:
    # An observer may ignore one real row, so `_remembers_inputs` misses it, yet our probes would change it.
    return any("Observer" in type(part).__name__ for part in module.modules())


def _derive(module: nn.Module, rows: Tensor) -> _Derived:
    width = rows.shape[-1]
    trials = torch.randn(1, 1, 1 + _TRIALS, width, generator=torch.Generator().manual_seed(0), device="cpu")
    # A probe with one large channel reveals quantised activations. Other scales reveal a bias or a clamp.
    trials[..., 1:3, 0] = width**0.5
    trials[..., 3, :] /= 16
    trials[..., 4, :] *= 16
    trials = trials.to(rows.device, rows.dtype)
    probe, trials = trials[:, :, :1].clone(), trials[:, :, 1:]
    answer, matrix = module(probe), answer_to_identity(module, rows)
    if type(answer) is not Tensor or matrix.dtype not in _TOLERANCES:
        return _Derived(probe, answer, None)
    expected = module(trials)[0, 0].float()
    # A block at a time, so that no second copy of the matrix is made.
    predicted = torch.cat(
        [(block.float()[None] * trials[0, 0, :, None]).sum(2) for block in matrix.split(256)], 1
    )
    misses = (predicted - expected).norm(dim=1) > _TOLERANCES[matrix.dtype] * expected.norm(dim=1)
    return _Derived(probe, answer, None if misses.any() or not expected.isfinite().all() else matrix)


def answer_to_identity(module: nn.Module, rows: Tensor) -> Tensor:
    identity = torch.eye(rows.shape[-1], dtype=rows.dtype, device=rows.device)
    return module(identity[None, None])[0, 0].to(rows.dtype).T.contiguous()


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and a.device == b.device and a.shape[-1] == b.shape[-1]
