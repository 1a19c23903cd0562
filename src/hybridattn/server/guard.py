"""Checks each HTTP request's key and size, before anything else looks at it."""

from hmac import compare_digest

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hybridattn.server.errors import ApiError
from hybridattn.server.metrics import Metrics
from hybridattn.server.settings import Settings


class Guard:
    """ASGI middleware. It leaves the body in `request.state.body`, and counts the responses."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        request = Request(scope, receive)
        try:
            if scope["path"] != "/health":
                self._check_key(request.headers.get("authorization", ""))
            request.state.body = await self._read(request)
        except ApiError as error:
            return await error.response()(scope, receive, count_and_send)
        except ClientDisconnect:
            return None
        return await self._app(scope, receive, count_and_send)

    def _check_key(self, authorization: str) -> None:
        key, (scheme, _, given) = self._settings.api_key, authorization.partition(" ")
        # Starlette reads a header's bytes as Latin-1.
        if key is not None and not (
            scheme.lower() == "bearer" and compare_digest(given.encode("latin-1"), key.encode())
        ):
            raise ApiError("the API key is wrong or missing", status=401, code="invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        self._check_size(int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(f"the body is larger than {limit} bytes", status=413, code="request_too_large")
