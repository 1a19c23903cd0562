"""The JSON of replies, whole or as server-sent events."""

import json
import time
import uuid
from collections import Counter
from typing import Any

from hybridattn.engine.requests import Logprobs
from hybridattn.server.reading import Delta

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
Json = dict[str, Any]


def event(body: Json) -> str:
    # Only ASCII, because some clients split lines at Unicode's other line ends too.
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


class Reply:
    """What both endpoints' replies share."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model_name: str, backend: Any, streams: bool) -> None:
        self._backend, self._streams = backend, streams
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if streams else self.whole_kind,
            "created": int(time.time()),
            "model": model_name,
        }

    def body(self, choices: list[Json], **more: Any) -> Json:
        return self._head | {"choices": choices} | more

    def choice(self, index: int, delta: Delta, logprobs: list[Logprobs] | None) -> Json:
        listed = None if logprobs is None else self._logprobs(index, delta.tokens, logprobs)
        return {
            "index": index,
            **self._said(index, delta),
            "logprobs": listed,
            "finish_reason": delta.finish_reason,
        }

    def _said(self, index: int, delta: Delta) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, tokens: list[int], logprobs: list[Logprobs]) -> Json:
        raise NotImplementedError

    def _spelled(self, token: int) -> str:
        return self._backend.decode([token], skip_special_tokens=False)


class ChatReply(Reply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model_name: str, backend: Any, streams: bool) -> None:
        super().__init__(model_name, backend, streams)
        self._calls: dict[int, int] = {}  # how many each answer has made, once it has started

    def _said(self, index: int, delta: Delta) -> Json:
        message: Json = {}
        if index not in self._calls:
            self._calls[index] = 0
            message = {"role": "assistant", "content": None if delta.calls else ""}
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        for call in delta.calls:
            function = {"name": call.name, "arguments": call.arguments}
            listed = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            place = {"index": self._calls[index]} if self._streams else {}
            message.setdefault("tool_calls", []).append(place | listed)
            self._calls[index] += 1
        return {"delta" if self._streams else "message": message}

    def _logprobs(self, index: int, tokens: list[int], logprobs: list[Logprobs]) -> Json:
        content = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, (chosen, top) in zip(tokens, logprobs)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spelled(token)
        encoded = None if "\ufffd" in text else list(text.encode())  # None for a part of a character
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": encoded}


class CompletionReply(Reply):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model_name: str, backend: Any, streams: bool) -> None:
        super().__init__(model_name, backend, streams)
        self._offsets: Counter[int] = Counter()

    def _said(self, index: int, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, index: int, tokens: list[int], logprobs: list[Logprobs]) -> Json:
        texts, offsets = [self._spelled(token) for token in tokens], []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "text_offset": offsets,
            "token_logprobs": [max(_LEAST_LOGPROB, chosen) for chosen, _ in logprobs],
            # Where two tokens have one spelling, the likelier comes last and stays.
            "top_logprobs": [
                {self._spelled(token): max(_LEAST_LOGPROB, logprob) for token, logprob in reversed(top)}
                for _, top in logprobs
            ],
        }
