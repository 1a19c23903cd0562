"""Which threads are recording their launches."""

from threading import get_ident
from typing import Any

LOGS: dict[int, list[Any]] = {}  # by thread: what it has done since its recording began


def is_recording() -> bool:
    return bool(LOGS) and get_ident() in LOGS


def log(event: Any) -> None:
    """Adds to this thread's recording, if it has one."""
    if is_recording():
        LOGS[get_ident()].append(event)
