"""The command's consoles. Names, messages and continuations are the user's text, and print as text."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

from hybridattn.cli.job import Progress

# Control characters but for tab and newline, overrides of the writing direction, and undecodable bytes.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _NOT_TEXT.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        encodable = printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)
        return super().render_str(encodable, **options)


def console(*, stderr: bool = False) -> Console:
    return _PlainConsole(stderr=stderr, markup=False, emoji=False, highlight=False)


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
