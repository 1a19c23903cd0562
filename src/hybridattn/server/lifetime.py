"""Starts and ends a server."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from hybridattn.engine import Engine
from hybridattn.server.app import build_app
from hybridattn.server.bridge import Bridge
from hybridattn.server.service import Service
from hybridattn.server.settings import Settings

_LAST_WORDS_SECONDS = 2  # for clients to take the errors that end their answers


def bind(host: str, port: int) -> socket.socket:
    """Takes the address without listening yet, so that a busy port is known before a model loads."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


class Server:
    """Serves `engine` on `listener`, a socket from `bind`."""

    def __init__(self, engine: Engine, tokenizer: Any, listener: socket.socket, settings: Settings) -> None:
        self._listener, self._grace = listener, settings.grace_seconds
        self._loop = asyncio.new_event_loop()
        self._bridge = Bridge(engine, self._loop)
        self._service = Service(engine, tokenizer, settings, self._bridge)
        config = uvicorn.Config(
            build_app(self._service),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="info" if settings.log_requests else "warning",
            timeout_graceful_shutdown=int(self._grace) + 1 + _LAST_WORDS_SECONDS,
        )
        self._http = uvicorn.Server(config)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Steps the engine on this thread and answers HTTP on another, until `stop`.

        Call it on the thread that loaded the model: each thread that runs PyTorch gets its own team of OpenMP
        threads, and OpenMP stops its threads spinning once there are more of them than cores.
        """
        self._listener.listen()
        try:
            with ThreadPoolExecutor(1, "http") as executor:
                served = executor.submit(self._loop.run_until_complete, self._http.serve([self._listener]))
                served.add_done_callback(lambda _: self._bridge.close())
                try:
                    on_ready()
                    self._bridge.run()
                except BaseException:
                    self._end(0, "the server failed, and is stopping")
                    raise
                served.result()
        finally:
            self._service.close()
            self._listener.close()
            self._loop.close()

    def stop(self) -> None:
        """Takes no more requests, and gives those under way their grace. A second call ends them at once.

        Any thread may call it, and so may a signal handler.
        """
        self._end(0 if self._http.should_exit else self._grace, "the server is stopping")

    def _end(self, delay: float, reason: str) -> None:
        self._http.should_exit = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.call_later, delay, self._bridge.abort, reason)
