"""Joins the event loop to the thread that steps the engine, so that neither waits for the other."""

import asyncio
import threading
from typing import Any

from hybridattn.engine import Engine, Request, Update
from hybridattn.server.errors import ApiError

Inbox = asyncio.Queue[Update | ApiError]


class Bridge:
    """`run` belongs to the engine's thread and `close` to any. All else belongs to the event loop."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop = engine, loop
        self._inboxes: dict[Request, Inbox] = {}
        self._wake, self._closed = threading.Event(), False
        self._refusal: str | None = None

    def run(self) -> None:
        """Steps the engine whenever it has work, until `close`."""
        while not self._closed:
            if not self._engine.busy:
                self._wake.wait()
                self._wake.clear()
            elif updates := self._engine.step():
                self._loop.call_soon_threadsafe(self._deliver, updates)

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def __len__(self) -> int:
        return len(self._inboxes)

    def check_open(self) -> None:
        if self._refusal is not None:
            raise ApiError(self._refusal, status=503)

    def submit(self, inbox: Inbox, prompt: list[int], **options: Any) -> Request:
        self.check_open()
        request = self._engine.submit(prompt, **options)
        self._inboxes[request] = inbox
        self._wake.set()
        return request

    def release(self, request: Request) -> None:
        """Nobody listens to `request` any more. If it has not finished, the engine frees its pages."""
        if self._inboxes.pop(request, None) is not None:
            self._engine.cancel(request)
            self._wake.set()

    def abort(self, reason: str) -> None:
        """Fails the answers under way, and all later ones."""
        self._refusal = reason
        for inbox in set(self._inboxes.values()):
            inbox.put_nowait(ApiError(reason, status=503))

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if (inbox := self._inboxes.get(update.request)) is not None:
                inbox.put_nowait(update)
