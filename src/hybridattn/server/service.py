"""What all requests share, and the conversion of a request's body into prompts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from transformers.cli.serving.utils import build_response_parser

from hybridattn.engine import Engine
from hybridattn.server.bridge import Bridge
from hybridattn.server.errors import ApiError
from hybridattn.server.metrics import Metrics
from hybridattn.server.prompts import Prompter
from hybridattn.server.protocol import Body, ChatBody, CompletionBody
from hybridattn.server.reading import Reader
from hybridattn.server.sampling import Sampling
from hybridattn.server.settings import Settings

# Bodies of more bytes are tokenised on a thread of their own, so that they delay no short one.
_LONG_BODY = 2**16


@dataclass
class Answer:
    """One of a reply's choices."""

    index: int
    prompt: list[int]
    reader: Reader
    echo: str = ""
    listed: int = 0  # tokens whose log-probabilities the client has


class Service:
    def __init__(self, engine: Engine, tokenizer: Any, settings: Settings, bridge: Bridge) -> None:
        self.settings, self.bridge, self.metrics = settings, bridge, Metrics(engine)
        self.sampling, self.backend = Sampling(engine, tokenizer), tokenizer.backend_tokenizer
        self._tokenizer, self._config, self.max_length = tokenizer, engine.model.config, engine.max_length
        self._capacity, self._preparing = engine.max_sequences + settings.max_queue, 0
        self._vocabulary: int = self._config.get_text_config().vocab_size
        self._workers = [
            (ThreadPoolExecutor(1, "tokenizer"), Prompter(tokenizer, self._config, engine.max_length))
            for _ in ("short bodies", "long bodies")
        ]

    def close(self) -> None:
        for executor, _ in self._workers:
            executor.shutdown(cancel_futures=True)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self.settings.model_name):
            raise ApiError(
                f"this server has the model {served!r}, not {name!r}",
                "model",
                status=404,
                code="model_not_found",
            )

    async def prepare(self, kind: type[Body], raw: bytes) -> tuple[Body, list[Answer]]:
        self.check_room(1)
        executor, prompter = self._workers[len(raw) > _LONG_BODY]
        self._preparing += 1
        try:
            return await asyncio.wrap_future(executor.submit(self._answers, kind, raw, prompter))
        finally:
            self._preparing -= 1

    def check_room(self, answers: int) -> None:
        if len(self.bridge) + self._preparing + answers > self._capacity:
            raise ApiError("the server's queue is full; try again soon", status=429, code="queue_full")

    def _answers(self, kind: type[Body], raw: bytes, prompter: Prompter) -> tuple[Body, list[Answer]]:
        body: Any = kind.parse(raw)
        self.check_model(body.model)
        self._check_ids([int(token) for token in body.logit_bias], "logit_bias")
        count = body.n * (len(body.prompts) if isinstance(body, CompletionBody) else 1)
        if count > self._capacity:
            raise ApiError(f"the request asks for {count} answers, but the queue holds {self._capacity}", "n")
        prompts = [prompter.chat(body)] if isinstance(body, ChatBody) else map(prompter.text, body.prompts)
        answers: list[Answer] = []
        for prompt in prompts:
            self._check_prompt(prompt, "messages" if isinstance(body, ChatBody) else "prompt")
            answers += [self._answer(body, prompt, len(answers) + index) for index in range(body.n)]
        return body, answers

    def _check_prompt(self, prompt: list[int], param: str) -> None:
        """The engine checks this too, but a reader decodes the prompt first."""
        if len(prompt) >= self.max_length:
            message = f"the prompt has {len(prompt)} tokens, which fills the context of {self.max_length}"
            raise ApiError(message, param, code="context_length_exceeded")
        self._check_ids(prompt, param)

    def _check_ids(self, ids: list[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self._vocabulary:
                raise ApiError(f"{param} holds {token}, which is not a token id of this model", param)

    def _answer(self, body: Any, prompt: list[int], index: int) -> Answer:
        reading = self.backend, self.sampling.ends(body), body.stops
        if isinstance(body, ChatBody):
            tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
            parser = build_response_parser(self._tokenizer, self._config, prompt, tools)
            return Answer(
                index, prompt, Reader(*reading, parser=parser, one_call=not body.parallel_tool_calls)
            )
        given = body.prompts[index // body.n] if body.echo else ""
        echo = given if isinstance(given, str) else self.backend.decode(given, skip_special_tokens=False)
        return Answer(index, prompt, Reader(*reading, context=prompt), echo)
