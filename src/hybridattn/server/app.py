"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import CancelOnDisconnect

from hybridattn.server.errors import ApiError, for_client
from hybridattn.server.exchange import Exchange
from hybridattn.server.guard import Guard
from hybridattn.server.protocol import Body, ChatBody, CompletionBody
from hybridattn.server.service import Service


def build_app(service: Service) -> Guard:
    app = FastAPI(openapi_url=None)
    card = {
        "id": service.settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "hybridattn",
        "max_model_len": service.max_length,
    }

    async def answer(kind: type[Body], request: Request) -> Exchange:
        # A web page can make a browser post any other type to a local server, without asking it first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("the Content-Type must be application/json")
        arrival = time.perf_counter()
        return Exchange(service, *await service.prepare(kind, request.state.body), arrival)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(ChatBody, request)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(CompletionBody, request)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.bridge.check_open()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _in_openai_form)
    return Guard(CancelOnDisconnect(app), service.settings, service.metrics)


async def _in_openai_form(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    return for_client(error).response()
