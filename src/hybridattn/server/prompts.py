"""From a request's messages or text to token ids."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from jinja2 import TemplateError
from pydantic_core import from_json
from transformers.cli.serving.utils import get_response_template

from hybridattn.server.errors import ApiError, unsupported
from hybridattn.server.protocol import ChatBody, Message

_CHARACTERS_PER_TOKEN = 8  # More than most text has.
_CUT_TOKENS = 64  # More than cutting a text can add to the tokens before the cut.


class Prompter:
    """For one thread only: to keep a special token as text, transformers switches the tokenizer's mode."""

    def __init__(self, tokenizer: Any, config: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = copy.deepcopy(tokenizer), max_length
        self._parses_calls = "tool_calls" in (get_response_template(tokenizer, config) or {}).get(
            "fields", ()
        )
        self._added_tokens = [token for token in tokenizer.get_added_vocab() if not token.isspace()]
        # A variable with one of these names would steer transformers, or replace the template.
        self._reserved = {*inspect.signature(type(tokenizer).apply_chat_template).parameters}
        self._reserved |= {"messages", "conversations"}

    def text(self, prompt: str | list[int]) -> list[int]:
        """A raw prompt is its own template, so here the spelling of a special token is that token."""
        if not isinstance(prompt, str):
            return prompt
        self._refuse_far_too_long(prompt, "prompt")
        return self._tokenizer.encode(prompt, verbose=False)

    def chat(self, body: ChatBody) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions", "messages")
        messages = [_for_template(message) for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
        variables = self._variables(body, tools or None)
        # transformers sanitises values alone.
        for key in set(_keys([messages, variables])):
            if any(token in key for token in self._added_tokens):
                raise ApiError(f"a JSON key spells one of the model's special tokens: {key!r}")
        render = self._tokenizer.apply_chat_template
        try:
            text = render(messages, add_generation_prompt=True, tokenize=False, **variables)
            self._refuse_far_too_long(text, "messages")
            options = {"sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
            return render(messages, add_generation_prompt=True, return_dict=False, **options, **variables)
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"the model's chat template refused the request: {error}", "messages") from None

    def _variables(self, body: ChatBody, tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        template = self._tokenizer.get_chat_template(tools=tools)
        if tools and not (self._parses_calls and "tools" in template):
            raise unsupported("tools", "transformers has no template for this model's tool calls")
        if reserved := sorted(self._reserved.intersection(body.chat_template_kwargs)):
            raise unsupported(f"chat_template_kwargs.{reserved[0]}", "it is no variable of the template")
        variables = body.chat_template_kwargs | {"tools": tools}
        if body.reasoning_effort is not None:
            if "reasoning_effort" not in template:
                raise unsupported("reasoning_effort", "this model's chat template does not read it")
            variables["reasoning_effort"] = body.reasoning_effort
        return variables

    def _refuse_far_too_long(self, text: str, param: str) -> None:
        """Megabytes of text take seconds to tokenise, and their start is enough to tell."""
        most = self._max_length + _CUT_TOKENS
        start = text[: _CHARACTERS_PER_TOKEN * most]
        if start != text and len(self._tokenizer.encode(start, verbose=False)) > most:
            message = f"the prompt has more tokens than the context of {self._max_length}"
            raise ApiError(message, param, code="context_length_exceeded")


def _for_template(message: Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"a {message.role} message needs content", "messages")
    shaped = message.model_dump(exclude_none=True)
    parts = message.content or ""
    shaped["content"] = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
    shaped["role"] = "system" if message.role == "developer" else message.role
    for call in shaped.get("tool_calls", ()):
        try:
            arguments = from_json(call["function"]["arguments"] or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise ApiError("a tool call's arguments must be a JSON object in a string", "messages")
        call["function"]["arguments"] = arguments
    return shaped


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from _keys(member)
