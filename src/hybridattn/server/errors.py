"""Errors in OpenAI's form."""

from typing import Any

from fastapi.responses import JSONResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_TEXT = 500  # A message may quote what the client sent.


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None):
        super().__init__(message[:_LONGEST_TEXT])
        self.param, self.status, self.code = param and param[:_LONGEST_TEXT], status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def unsupported(param: str, reason: str = "") -> ApiError:
    message = f"{param} is not supported" + (reason and f": {reason}")
    return ApiError(message, param, code="unsupported_parameter")


def for_client(error: Exception) -> ApiError:
    """What an unforeseen error says is for the server's log alone."""
    if isinstance(error, ApiError):
        return error
    return ApiError("the server failed on this request; its log says why", status=500)
