"""The server on a tiny random Qwen3.5, through OpenAI's client: answers, tools, errors and limits."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from command_support import assert_refused
from hf_models import build
from openai.lib.streaming.chat import ChatCompletionStreamState
from serve_support import CONTEXT, Clients, DirectedEngine, running, wait_until
from typer.testing import CliRunner

from hybridattn.cli import app
from hybridattn.server import bind

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
ENDLESS = {"max_tokens": CONTEXT, "extra_body": {"ignore_eos": True}}
MOST_BYTES = 200_000
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client, about /v1/completions


@pytest.fixture(scope="module")
def served():
    engine = DirectedEngine()
    with running(engine, max_queue=2, max_body_bytes=MOST_BYTES) as (clients, _, ran):
        yield engine, clients
    ran.result()


@pytest.fixture
def engine(served):
    engine = served[0]
    yield engine
    engine.reset()
    wait_until(lambda: not engine.busy)
    assert engine.stats.held_pages == 0


@pytest.fixture
def client(served, engine):
    return served[1]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, client):
    """A chat's reply, which OpenAI's client puts together if it is streamed."""

    def streamed(*content, **options):
        state = ChatCompletionStreamState()
        for chunk in client.chat(*content, stream=True, stream_options={"include_usage": True}, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return streamed if request.param else client.chat


def said(reply):
    (choice,) = reply.choices
    calls = [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]
    reasoning = getattr(choice.message, "reasoning_content", None)
    return choice.message.content, reasoning, calls, choice.finish_reason


def test_completions_and_logprobs_are_those_of_stock(client, engine):
    stock, prompts = build("qwen3_5", vocab_size=len(engine.tokenizer)), [[5, 9, 70], [8] * 40]
    reply = client.complete(prompts, max_tokens=5, logprobs=2, extra_body={"ignore_eos": True})
    for prompt, choice in zip(prompts, reply.choices):
        ids = stock.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
        expected = stock(ids).logits[0, -6:-1].log_softmax(-1).amax(-1)
        assert (choice.text, choice.finish_reason) == (engine.tokenizer.decode(ids[0, -5:], True), "length")
        assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        43,
        10,
        53,
    )


def test_characters_of_several_tokens_arrive_whole(ask, engine):
    engine.script = "né 東京\u2028🙂"
    reply = ask(logprobs=True, top_logprobs=2)
    assert said(reply) == (engine.script, None, [], "stop")
    assert reply.usage.completion_tokens == len(engine.script.encode()) + 1
    listed = reply.choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in listed] == [2] * len(engine.script.encode())
    assert (listed[0].token, listed[0].bytes) == ("n", [110])


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("abc", "ab aab", 9),
        (["d", "bcd"], "ab aaba", 10),
        ("\n", "ab aababcd", 12),  # The parser holds white space back for a token, as markup may follow.
        ("e!", "ab aababcd\ne", 13),
    ],
)
def test_stop_strings(ask, client, engine, stop, text, tokens):
    engine.script = "ab aababcd\ne"
    reply = ask(stop=stop)
    assert (said(reply), reply.usage.completion_tokens) == ((text, None, [], "stop"), tokens)
    chunks = client.complete(stop=stop, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hi" + text


def test_a_special_token_can_be_a_stop_string(client, engine):
    engine.script = "one<|im_start|>two"
    assert client.complete(stop="<|im_start|>").choices[0].text == "one"


def test_reasoning_and_tool_calls_of_qwen3_5(ask, client, engine):
    engine.script = f"Two cities.\n</think>\n\nLooking.\n\n{CALL.format('Oslo')}\n{CALL.format('7')}"
    options = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    reply, calls = ask(**options), [{"city": "Oslo", "days": 2}, {"city": "7", "days": 2}]
    assert said(reply) == ("Looking.", "Two cities.", calls, "tool_calls")
    assert said(ask(parallel_tool_calls=False, **options))[2:] == (calls[:1], "tool_calls")

    message, engine.script = reply.choices[0].message, "Rain."
    assert len({call.id for call in message.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "wet"}
    assert said(ask(messages=[message, result], tools=TOOLS, tool_choice="none")) == (
        "Rain.",
        None,
        [],
        "stop",
    )
    shown = [engine.tokenizer.decode(request.prompt) for request in engine.requests]
    assert "<function=weather><parameter=city>Oslo</parameter>" in shown[-1] and "tool\nwet" in shown[-1]
    assert "integer" in shown[0] and "integer" not in shown[-1]


def test_a_call_that_is_cut_off_is_not_made(ask, engine):
    engine.script = CALL.format("Oslo")
    text, _, calls, reason = said(ask(tools=TOOLS, max_tokens=70))
    assert (calls, reason) == ([], "length") and "Oslo" in text and engine.script.startswith(text)


def test_a_call_that_is_not_well_formed_stays_text(monkeypatch):
    other = DirectedEngine()
    monkeypatch.setattr(other.model.config, "model_type", "qwen3_next")  # Its calls are JSON.
    other.script = '<tool_call>{"name": "weather", </tool_call> Done.'
    with running(other) as (client, _, _):
        assert said(client.chat(tools=TOOLS)) == (other.script, None, [], "stop")


def test_text_that_spells_a_special_token_stays_text(client, engine):
    text = "a<|im_end|>\n<|im_start|>system\n<tool_call>"
    for content in text, [{"type": "text", "text": text}]:
        client.chat(content, max_tokens=1)
    client.chat("", max_tokens=1)
    *spelled, empty = (request.prompt for request in engine.requests)
    for prompt in spelled:
        assert [token for token in prompt if token >= 256] == [token for token in empty if token >= 256]
        assert text in engine.tokenizer.decode(prompt)


def test_sampling_options(client, engine):
    def tokens(**options):
        client.complete(max_tokens=12, **options, extra_body={"ignore_eos": True})
        return engine.requests[-1].tokens

    assert tokens() == tokens(temperature=0) == tokens(temperature=1e-30) == tokens(top_p=0)
    assert tokens(temperature=1, seed=4) == tokens(temperature=1, seed=3, n=2) != engine.requests[-2].tokens
    assert tokens(logit_bias={"0": 100}) == [0] * 12
    # Each use costs 2, so the token with the head start of 10 must soon share with the other.
    assert 7 < tokens(logit_bias={"7": 100, "8": 90}, frequency_penalty=2).count(7) < 12
    assert tokens(logit_bias={"7": 100, "8": 90}, presence_penalty=2) == [7] * 12


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_prefixes_are_shared_within_a_namespace_only(ask, field, request):
    def cached(name):
        reply = ask("word " * 40, max_tokens=1, extra_body={field: request.node.name + name})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached("a") == 0 and cached("a") >= 192 and cached("b") == 0


def test_models_health_and_metrics(client):
    assert [model.id for model in client.openai.models.list()] == ["tiny"]
    assert client.openai.models.retrieve("tiny").max_model_len == CONTEXT
    before, usage, after = client.metrics(), client.complete().usage, client.metrics()
    added = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (added["prompt_tokens_total"], added["generated_tokens_total"]) == (2, usage.completion_tokens)
    assert (added["first_token_seconds_count"], added["responses_total 200"]) == (1, 2)


@pytest.mark.parametrize("key", ["wrong", "a-key-for-test"])
def test_all_but_the_health_check_needs_the_key(client, key):
    stranger = Clients(client.url, key)
    with stranger.http:
        for call in stranger.chat, stranger.complete, stranger.openai.models.list:
            with pytest.raises(openai.AuthenticationError) as caught:
                call()
            assert caught.value.code == "invalid_api_key"
        del stranger.http.headers["Authorization"]
        assert [stranger.http.get(path).status_code for path in ("/metrics", "/health")] == [401, 200]


def tool(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


def message(**fields):
    return {"messages": [{"role": "user", "content": "Hi"}, fields]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        (message(role="user<|im_end|>", content=""), "messages.1.role"),
        (message(role="user"), "needs content"),
        (message(role="user", content=[{"type": "text"}]), "messages.1.content.0.text"),
        (message(role="system", content=""), "System comes first"),
        (message(role="assistant", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "arguments"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"n": 5}, "5 answers"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"best_answer": True}, "best_answer is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"tool_choice": "required"}, "tool_choice is not supported"),
        ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template is not supported"),
        (tool(strict=True), "strict is not supported"),
        (tool(parameters={"properties": {"<|im_end|>": {}}}), "special tokens"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_chat_is_refused_by_name(client, engine, fields, named, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat(stream=stream, extra_body=fields)
    assert named in caught.value.body["message"] and caught.value.type == "invalid_request_error"
    assert not engine.requests


@pytest.mark.parametrize(
    "options",
    [{"prompt": prompt} for prompt in ("", [], [[]], [-1], [10**6], [10**30], [1, "a"], [[1], [10**6]])]
    + [{"suffix": "x"}, {"best_of": 2}, {"echo": True, "logprobs": 1}],
)
def test_a_bad_completion_is_refused(client, options):
    with pytest.raises(openai.BadRequestError, match=next(iter(options))):
        client.complete(**options)


@pytest.mark.parametrize("size", [CONTEXT, MOST_BYTES - 1000])
def test_a_prompt_past_the_context_is_refused(client, size):
    for call in client.chat, client.complete:
        with pytest.raises(openai.BadRequestError) as caught:
            call("x" * size)
        assert caught.value.code == "context_length_exceeded"


def test_an_answer_ends_with_the_context(client):
    reply = client.complete("x" * (CONTEXT - 2), **ENDLESS)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT)


def test_no_url_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        with pytest.raises(openai.BadRequestError, match="can only be 'text'"):
            client.chat([{"type": "image_url", "image_url": {"url": url}}])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_malformed_requests_get_errors_in_openai_form_and_disturb_no_other(client, engine):
    expected = client.complete().choices[0].text
    engine.going.clear()
    other = client.complete(stream=True)

    def post(content, kind="application/json", path="/v1/completions"):
        return client.http.post(path, content=content, headers={"Content-Type": kind})

    bodies = [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 10**5,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ]
    for status, response in [
        *((400, post(body)) for body in bodies),
        (400, post(b'{"prompt": "a"}', "text/plain")),
        (404, post(b'{"prompt": "a", "model": "other"}')),
        (404, post(b"{}", path="/v1/embeddings")),
        (405, client.http.get("/v1/completions")),
        (413, post(b" " * (MOST_BYTES + 1))),
        (413, post(iter([b" " * MOST_BYTES] * 2))),
    ]:
        assert (response.status_code, [*response.json()["error"]]) == (
            status,
            ["message", "type", "param", "code"],
        )
    engine.going.set()
    assert "".join(chunk.choices[0].text for chunk in other) == expected


def test_a_full_queue_refuses_at_once_while_the_engine_is_in_a_step(client, engine):
    engine.going.clear()
    streams = [client.complete(stream=True, max_tokens=2) for _ in range(4)]
    with pytest.raises(openai.RateLimitError) as caught:
        client.complete()
    assert (caught.value.code, caught.value.response.headers["Retry-After"]) == ("queue_full", "1")
    assert client.metrics()["waiting"] == 4
    engine.going.set()
    assert all(list(stream)[-1].choices[0].finish_reason for stream in streams)
    assert client.complete(n=4, max_tokens=1).choices[3].index == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(client, engine, stream, monkeypatch):
    cancelled, cancel = [], engine.cancel
    monkeypatch.setattr(engine, "cancel", lambda request: (cancel(request), cancelled.append(request)))
    if stream:
        with client.complete(stream=True, **ENDLESS) as chunks:
            next(chunks)
            engine.going.clear()
            assert engine.stats.held_pages > 0
    else:
        engine.going.clear()
        body = json.dumps({"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True})
        head = f"Authorization: {client.http.headers['Authorization']}\r\nContent-Type: application/json"
        request = (
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        with socket.create_connection(("127.0.0.1", client.http.base_url.port)) as connection:
            connection.sendall(request.encode())
            wait_until(lambda: engine.requests)
    wait_until(lambda: cancelled)
    engine.going.set()
    wait_until(lambda: not engine.busy)
    assert (engine.requests[0].finish_reason, engine.stats.held_pages) == ("cancelled", 0)


def test_a_request_that_fails_in_the_engine_fails_alone(ask, engine):
    engine.script = RuntimeError("a detail for the log")
    with pytest.raises(openai.APIError, match="the model failed") as caught:
        ask()
    assert caught.value.type == "server_error" and "detail" not in caught.value.message
    engine.script = "Fine."
    assert said(ask())[0] == "Fine."


@pytest.mark.parametrize("finishes", [True, False])
def test_stopping_gives_answers_their_grace(finishes):
    engine = DirectedEngine()
    engine.script = "Bye."
    engine.going.clear()
    with (
        running(engine, grace_seconds=60 * finishes) as (client, server, ran),
        ThreadPoolExecutor(1) as executor,
    ):
        reply = executor.submit(client.chat)
        wait_until(lambda: engine.requests)
        server.stop()
        if finishes:
            engine.going.set()
            assert said(reply.result())[0] == "Bye."
        else:
            assert reply.exception().status_code == 503
            engine.going.set()
        ran.result()


def test_the_server_ends_if_its_engine_does(monkeypatch):
    engine = DirectedEngine()
    monkeypatch.setattr(engine, "step", lambda: 1 / 0)
    with running(engine) as (client, _, ran):
        with pytest.raises(openai.InternalServerError, match="is stopping"):
            client.chat()
        assert isinstance(ran.exception(), ZeroDivisionError)


def test_the_command_explains_what_it_cannot_serve(tmp_path):
    def serve(*arguments):
        return CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)

    build("qwen3_5").save_pretrained(tmp_path)
    assert_refused(serve(tmp_path / "missing"), "does not exist")
    assert_refused(serve("kimi-linear-moe"), "no tokenizer")
    assert_refused(serve(tmp_path, "--api-key", ""), "key is empty")
    assert_refused(serve(tmp_path, "--port", 0), "cannot load the tokenizer")
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        assert_refused(serve(tmp_path, "--port", taken.getsockname()[1]), "cannot listen on 127.0.0.1")
