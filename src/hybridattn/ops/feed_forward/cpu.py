"""Launches the CPU kernel of MLPs and experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.backends.cpu.pages import prefer_huge_pages
from hybridattn.ops.feed_forward.api import ExpertsCall, MlpCall, Results
from hybridattn.ops.rms_norm.cpu import NORM_FIELDS


class _Totals(NamedTuple):
    totals: Tensor  # float32 [T,O]


_NAME = "hybridattn.ops.feed_forward.cpu_kernel:forward"
_MLP = Kernel(_NAME, MlpCall, Results, renamed=NORM_FIELDS, absent=("shares", "experts", "totals"))
_EXPERTS = Kernel(_NAME, ExpertsCall, Results, _Totals, absent=("branch", *NORM_FIELDS))


def mlp(call: MlpCall, results: Results) -> None:
    _MLP(call, results, size=results.out.numel() * call.matrices.down.shape[-1])


def mix_experts(call: ExpertsCall, results: Results) -> None:
    totals = _Totals(torch.empty_like(results.out, dtype=torch.float32))
    prefer_huge_pages(totals)
    _EXPERTS(call, results, totals, size=results.out.numel() * call.matrices.down.shape[-1])
