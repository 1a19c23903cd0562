"""The bodies of requests. A field that is not listed here is refused, and `null` means the default."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from hybridattn.server.errors import ApiError, unsupported

T = TypeVar("T")
# Validation stops at the first error, so that a long list of bad items stays cheap.
Items = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, Field(max_length=256)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    # OpenAI's options that we do not have, each with the values that ask for nothing.
    only: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, harmless in cls.only.items():
            if given.pop(name, harmless[0]) not in harmless:
                raise unsupported(name, f"it can only be {' or '.join(map(repr, harmless))}")
        return given


class _Echoed(_Object):
    """Clients send our answers back with fields of their own, such as `annotations` and `index`."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Echoed):
    only: ClassVar = {"type": ("text",)}
    text: str


class Called(_Echoed):
    name: str
    arguments: str


class Call(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(_Echoed):
    only: ClassVar = {"audio": (None,), "function_call": (None,)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


class Function(_Object):
    only: ClassVar = {"strict": (False,)}
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class StreamOptions(_Object):
    only: ClassVar = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Body(_Object):
    """What both endpoints take."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
    ] = {}
    prompt_cache_key: Name | None = None
    # These only label a request.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str] | None = None
    # These are not OpenAI's. They have vLLM's names.
    cache_salt: Name | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # A union reports an error for each member. The deepest is for the one that the client meant.
            fault = max(error.errors(include_url=False, include_input=False), key=lambda x: len(x["loc"]))
            path = [str(step) for step in fault["loc"] if "[" not in str(step) and step not in _UNION_MEMBERS]
            if fault["type"] == "extra_forbidden":
                raise unsupported(".".join(path)) from None
            raise ApiError(
                f"{'.'.join(path) or 'the body'}: {fault['msg']}", ".".join(path) or None
            ) from None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def likeliest(self) -> int | None:
        """How many alternatives to list with each token's log-probability, or None for neither."""
        raise NotImplementedError


_UNION_MEMBERS = ("str", "constrained-str")


class ChatBody(Body):
    only: ClassVar = {
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }
    messages: Items[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", "no call can be forced, so it can only be 'auto' or 'none'")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionBody(Body):
    only: ClassVar = {"best_of": (1,), "suffix": ("",)}
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count | None = 16
    logprobs: Likeliest | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "a prompt has no logprobs, so ask for one of the two")
        return self

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def likeliest(self) -> int | None:
        return self.logprobs
