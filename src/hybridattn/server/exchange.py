"""Submits a request to the engine, and sends its reply."""

import logging
import time
from collections.abc import AsyncIterator

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from hybridattn.engine import Request, RequestError
from hybridattn.server.bridge import Inbox
from hybridattn.server.errors import ApiError, for_client
from hybridattn.server.protocol import Body, ChatBody
from hybridattn.server.reading import Delta
from hybridattn.server.replies import ChatReply, CompletionReply, Json, Reply, event
from hybridattn.server.service import Answer, Service

_log = logging.getLogger("uvicorn.error")


class Exchange(Response):
    """One reply. Its engine requests live only while it is being sent, however the sending ends."""

    def __init__(self, service: Service, body: Body, answers: list[Answer], arrival: float) -> None:
        super().__init__()
        self._service, self._body, self._arrival = service, body, arrival
        self._answers, self._inbox = answers, Inbox()
        self._submitted: dict[Request, Answer] = {}
        kind = ChatReply if isinstance(body, ChatBody) else CompletionReply
        self._reply: Reply = kind(service.settings.model_name, service.backend, body.stream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._submit()
            if self._body.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(self._events(), 200, headers, "text/event-stream").stream_response(
                    send
                )
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        finally:
            for request in self._submitted:
                self._service.bridge.release(request)

    def _submit(self) -> None:
        service = self._service
        service.check_room(len(self._answers))
        for answer in self._answers:
            options = service.sampling.options(self._body, len(answer.prompt), answer.index)
            try:
                self._submitted[service.bridge.submit(self._inbox, answer.prompt, **options)] = answer
            except RequestError as error:
                raise ApiError(str(error), error.option) from None

    async def _deltas(self) -> AsyncIterator[tuple[Request, Delta]]:
        metrics, unfinished, is_first = self._service.metrics, set(self._submitted), True
        while unfinished:
            update = await self._inbox.get()
            if isinstance(update, ApiError):
                raise update
            request, tokens, finish_reason = update
            if request not in unfinished:  # It ran on past a stop string.
                continue
            if finish_reason == "error":
                _log.error("A request failed in the engine", exc_info=request.error)
                raise ApiError("the model failed on this request; the server's log says why", status=500)
            if is_first:
                metrics.first_token.observe(time.perf_counter() - self._arrival)
            answer, is_first = self._submitted[request], False
            delta = answer.reader.read(tokens, finish_reason)
            delta.text, answer.echo = answer.echo + delta.text, ""
            if delta.finish_reason is not None:
                unfinished.remove(request)
                self._service.bridge.release(request)
            yield request, delta
        metrics.whole_reply.observe(time.perf_counter() - self._arrival)

    async def _whole(self) -> Json:
        wholes = {request: Delta() for request in self._submitted}
        async for request, delta in self._deltas():
            wholes[request].extend(delta)
        return self._reply.body([self._choice(*pair) for pair in wholes.items()], usage=self._usage())

    async def _events(self) -> AsyncIterator[str]:
        counts = self._body.stream_options.include_usage
        try:
            async for request, delta in self._deltas():
                has_logprobs = delta.tokens and self._body.likeliest is not None
                if delta.text or delta.reasoning or delta.calls or delta.finish_reason or has_logprobs:
                    more = {"usage": None} if counts else {}
                    yield event(self._reply.body([self._choice(request, delta)], **more))
        except Exception as error:  # The status line is already on its way.
            if not isinstance(error, ApiError):
                _log.exception("A stream failed")
            yield event(for_client(error).body())
            return
        if counts:
            yield event(self._reply.body([], usage=self._usage()))
        yield "data: [DONE]\n\n"

    def _choice(self, request: Request, delta: Delta) -> Json:
        answer, logprobs = self._submitted[request], None
        if self._body.likeliest is not None:
            logprobs = request.logprobs[answer.listed : answer.listed + len(delta.tokens)]
            answer.listed += len(delta.tokens)
        return self._reply.choice(answer.index, delta, logprobs)

    def _usage(self) -> Json:
        prompts = list(self._submitted)[:: self._body.n]  # A prompt counts once, however many answers it has.
        prompt_tokens = sum(len(request.prompt) for request in prompts)
        completion_tokens = sum(answer.reader.count for answer in self._answers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in prompts)},
        }
