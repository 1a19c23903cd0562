"""`hybridattn check`: each op on each back end of this machine, against the float64 reference."""

import os
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import torch
from rich import box
from rich.table import Table
from rich.text import Text
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import hybridattn
from hybridattn.backends.cpu import target
from hybridattn.cli.check_blocks import block_cases
from hybridattn.cli.check_cases import Case, cases
from hybridattn.cli.job import CommandError
from hybridattn.cli.output import console, finite, format_error, progress_display
from hybridattn.testing import accuracy

_BOUNDS = {"forward": accuracy.RESULT_BOUNDS, "backward": accuracy.GRADIENT_BOUNDS}


def check(backend: str | None, dtypes: list[str], *, gradients: bool) -> dict[str, Any]:
    devices, unavailable = _find_devices(backend, dtypes)
    if not devices:
        raise CommandError(f"the {backend} back end is not available: {unavailable['triton']}")
    with progress_display() as progress:
        for device in devices:
            device["results"] = []
            for dtype in device["dtypes"]:
                progress(f"checking {device['backend']} on {device['device']} in {dtype}")
                makers = [cases, block_cases] if device["backend"] == "cpu" else [cases]
                for case in (case for make in makers for case in make(getattr(torch, dtype))):
                    passes = ["forward", "backward"] if gradients and case.differentiable else ["forward"]
                    device["results"] += [_check_case(case, device, dtype, which) for which in passes]
    return {
        "hybridattn": hybridattn.__version__,
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "devices": devices,
        "unavailable": unavailable,
        "passed": all(result["passed"] for device in devices for result in device["results"]),
    }


def _find_devices(backend: str | None, dtypes: list[str]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The devices to check, and why a back end has none."""
    found = [] if backend == "triton" else [("cpu", "cpu", target.describe(), dtypes)]
    unavailable = {}
    if backend == "cpu":
        pass
    elif find_spec("triton") is None:
        unavailable["triton"] = "Triton is not installed"
    elif os.environ.get("TRITON_INTERPRET") == "1":
        if interpreted := [dtype for dtype in dtypes if dtype != "bfloat16"]:
            found.append(("triton", "cpu", "Triton's interpreter, not a GPU", interpreted))
        else:
            unavailable["triton"] = "Triton's interpreter cannot multiply bfloat16 matrices"
    elif not torch.cuda.is_available():
        unavailable["triton"] = "PyTorch sees no CUDA GPU"
    else:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            found.append(("triton", f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}", dtypes))
    return [dict(zip(("backend", "device", "hardware", "dtypes"), row)) for row in found], unavailable


def _check_case(case: Case, device: dict[str, Any], dtype: str, which: str) -> dict[str, Any]:
    name = f"{case.op}, {case.variant}" if case.variant else case.op
    bound = _BOUNDS[which][getattr(torch, dtype)]
    result: dict[str, Any] = {"op": name, "dtype": dtype, "pass": which, "bound": bound}
    try:
        found = _run(case, device["backend"], device["device"], which)
        wanted = _run(case, "reference", "cpu", which)
        errors = [_errors(*pair) for pair in zip(found, wanted, strict=True)]
    except Exception as error:  # One broken kernel must not hide the state of the others.
        return {**result, "error": None, "passed": False, "exception": f"{type(error).__name__}: {error}"}
    rms, worst = torch.tensor(errors, dtype=torch.float64).amax(0).tolist()  # A NaN wins.
    passed = rms <= bound and worst <= accuracy.WORST_FACTOR * bound
    return {**result, "error": finite(rms), "worst_error": finite(worst), "passed": passed}


def _run(case: Case, backend: str, device: str, which: str) -> list[Tensor]:
    """The results and what was written in place, or the gradients of all float inputs."""

    def prepare(value: Tensor) -> Tensor:
        widen = backend == "reference" and value.is_floating_point()
        value = value.to(device, torch.float64 if widen else value.dtype, copy=True)
        return value.requires_grad_(which == "backward" and value.is_floating_point())

    inputs = tree_map_only(Tensor, prepare, case.inputs)
    if case.functions is None:
        results = getattr(hybridattn, case.op)(**inputs, backend=backend)
    else:
        kernel, formula = case.functions
        results = (formula if backend == "reference" else kernel)(**inputs)
    results = [results] if isinstance(results, Tensor) else list(results or ())
    if which == "forward":
        return results if case.writes is None else [*results, inputs[case.writes]]
    generator = torch.Generator().manual_seed(0)
    # Multiples of 1/8 are the same numbers in every dtype.
    seeds = [(8 * torch.randn(x.shape, generator=generator)).round().div(8).to(x) for x in results]
    leaves = [value for value in tree_leaves(inputs) if isinstance(value, Tensor) and value.requires_grad]
    return list(torch.autograd.grad(results, leaves, seeds))


def _errors(found: Tensor, wanted: Tensor) -> list[float]:
    """The RMS error and the worst element's. Selections and FP8 bytes must be equal."""
    if not wanted.is_floating_point():
        return [float((found.cpu() != wanted).any())] * 2
    return [accuracy.relative_error(found, wanted), accuracy.worst_error(found, wanted)]


def show(result: dict[str, Any]) -> None:
    out = console()
    out.print(f"hybridattn {result['hybridattn']}, PyTorch {result['torch']}, threads: {result['threads']}")
    for device in result["devices"]:
        out.print(f"\nBack end {device['backend']} on {device['device']}: {device['hardware']}", style="bold")
        out.print("Relative RMS error against float64, forward / backward")
        out.print(_table(device))
        for row in device["results"]:
            if not row["passed"]:
                why = row.get("exception") or (
                    f"error {format_error(row['error'])}, bound {row['bound']:g}; in the worst element "
                    f"{format_error(row['worst_error'])}, bound {accuracy.WORST_FACTOR * row['bound']:g}"
                )
                out.print(f"FAILED {row['op']}, {row['pass']}, {row['dtype']}: {why}", style="red")
    for backend, reason in result["unavailable"].items():
        out.print(f"Back end {backend} was not checked: {reason}.")
    rows = [row for device in result["devices"] for row in device["results"]]
    if result["passed"]:
        out.print(f"All {len(rows)} checks passed.", style="bold green")
    else:
        out.print(f"{sum(not row['passed'] for row in rows)} of {len(rows)} checks FAILED.", style="bold red")


def _table(device: dict[str, Any]) -> Table:
    cells: dict[str, list[Text]] = {}
    for (op, _), rows in groupby(device["results"], lambda row: (row["op"], row["dtype"])):
        errors = [Text(f"{row['error']:.0e}") if row["passed"] else Text("FAIL", "red") for row in rows]
        cells.setdefault(op, []).append(Text(" / ").join(errors))
    table = Table("Op", *device["dtypes"], box=box.SIMPLE_HEAD)
    for op, errors in cells.items():
        table.add_row(op, *errors)
    return table
