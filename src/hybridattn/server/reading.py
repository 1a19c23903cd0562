"""From an answer's token ids, as they come, to its text, reasoning and tool calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks

_CONTEXT_TOKENS = 4  # Enough for a decoder to tell whether the answer starts with a space.
# What transformers' parser raises when the model writes a tool call that is not well formed.
_PARSING_ERRORS = (ValueError, KeyError, TypeError)


@dataclass
class Delta:
    """The next stretch of one answer."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # without the one that ended the answer
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.tokens += later.tokens
        self.finish_reason = later.finish_reason


class Reader:
    """Reads one answer. Whole answers are read by the token too, so they equal streamed ones.

    Args:
        backend: the `tokenizers.Tokenizer`.
        parser: transformers' `ResponseParser`. Without one, all is text.
        context: the tokens that the text continues.
        one_call: the first tool call ends the answer.
    """

    def __init__(
        self,
        backend: Any,
        ends: Collection[int],
        stops: list[str],
        *,
        parser: Any = None,
        context: Sequence[int] = (),
        one_call: bool = False,
    ) -> None:
        self._backend, self._ends, self._parser, self._one_call = backend, ends, parser, one_call
        self._stops, self._text, self._reasoning = _StopStrings(stops), _Stripped(), _Stripped()
        context = list(context[-_CONTEXT_TOKENS:])
        self._stream = DecodeStream([] if backend.decode(context).endswith("\ufffd") else context, True)
        self._unsent: list[int] = []  # the tokens since the last that gave any output
        self._is_parsed, self._called = parser is not None, False
        self.count = 0  # of the tokens that were read. The engine may have run past a stop string.

    def read(self, tokens: list[int], finish_reason: str | None) -> Delta:
        delta = Delta()
        for token in tokens:
            self.count += 1
            if token not in self._ends:
                delta.tokens.append(token)
                self._unsent.append(token)
                self._route(self._pieces(token), delta)
            if self._stops.found or (self._one_call and self._called):
                finish_reason = "stop"
                break
        else:
            if finish_reason is not None:
                self._route(self._last_pieces(is_cut=finish_reason == "length"), delta)
                rest = self._stops.rest()
                delta.text += self._text.feed(rest) if self._is_parsed else rest
        if self._stops.found:
            finish_reason = "stop"
        delta.finish_reason = "tool_calls" if finish_reason == "stop" and self._called else finish_reason
        return delta

    def _pieces(self, token: int) -> list[Any]:
        new = [token]
        if self._parser is not None:
            try:
                return response_events_to_chunks(self._parser.feed(new))
            except _PARSING_ERRORS:
                self._parser, new = None, self._unsent  # The client gets what the model wrote, as text.
        text = self._stream.step(self._backend, new)
        return [text] if text else []

    def _last_pieces(self, is_cut: bool) -> list[Any]:
        if self._parser is not None:
            try:
                pieces = response_events_to_chunks(self._parser.finalize()[1])
                # The parser closes a call that was cut off, with whatever arguments it has so far.
                if not (is_cut and any(isinstance(piece, ToolCall) for piece in pieces)):
                    return pieces
            except _PARSING_ERRORS:
                pass
        return [self._backend.decode(self._unsent)]

    def _route(self, pieces: list[Any], delta: Delta) -> None:
        if pieces:
            self._unsent = []
        for piece in pieces:
            if self._stops.found or (self._one_call and self._called):
                break
            if isinstance(piece, ToolCall):
                delta.calls.append(piece)
                self._called = True
            elif isinstance(piece, ReasoningText):
                delta.reasoning += self._reasoning.feed(piece)
            elif not self._is_parsed:
                delta.text += self._stops.feed(piece)
            else:
                # A stop string may be white space, so it is looked for before the end is stripped.
                delta.text += self._text.feed(self._stops.feed(piece if self._stops.fed else piece.lstrip()))


class _StopStrings:
    """Passes text on up to the first stop string, and holds back an end that may become one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self.fed = self.found = False

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        self.fed |= bool(text)
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def rest(self) -> str:
        return self._held


class _Stripped:
    """`str.strip` for text that comes in pieces. Templates put white space around their markup."""

    def __init__(self) -> None:
        self._held: str | None = None

    def feed(self, text: str) -> str:
        text = text.lstrip() if self._held is None else self._held + text
        kept = text.rstrip()
        if text:
            self._held = text[len(kept) :]
        return kept
