"""Shields imports and compilations from Ctrl-C, which would leave a compiler half set up for good."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def uninterrupted(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function` on another thread. Ctrl-C ends the wait at once, but the call still finishes."""
    if threading.current_thread() is not threading.main_thread():  # No other thread gets signals.
        return function(*args)
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="hybridattn compiler").start()
    return outcome.result()
