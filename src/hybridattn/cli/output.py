"""The command's consoles. Markup is off, because model names and error messages are the user's text."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from hybridattn.cli.job import Progress


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Prints each step on standard error. A terminal also gets a spinner and a clock."""
    columns = (progress.SpinnerColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console(stderr=True), transient=True) as display:
        display.add_task("")
        yield lambda step: display.console.print(step, style="dim")


def finite(error: float) -> float | None:
    """JSON has no NaN."""
    return error if math.isfinite(error) else None


def format_error(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"
