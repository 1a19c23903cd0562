"""`hybridattn serve` in a process of its own, on trained weights, through OpenAI's client."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serve_support import KEY, PATIENCE, Clients, wait_until

QUESTION = "Paris lies on the Seine, and Rome on the Tiber. " * 8 + "What is the capital of France?"
# The server needs no client library, although transformers imports one when it is there.
COMMAND = "import sys; sys.modules['openai'] = None; from hybridattn.cli import app; app()"


@pytest.fixture
def server(checkpoint):
    options = [
        "--port",
        "0",
        "--name",
        "tiny",
        "--max-length",
        "2048",
        "--max-sequences",
        "4",
        "--grace",
        "0",
    ]
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, "serve", checkpoint, *options, "--dtype", "float32"],
        env=os.environ | {"HYBRIDATTN_API_KEY": KEY},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            lines = []
            while not (lines and lines[-1].startswith("Serving")):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            client = Clients(re.search(r"(http://127\.0\.0\.1:\d+)/v1", lines[-1])[1])
            with client.http:
                yield client, process
        finally:
            process.kill()


def test_a_servers_life(server):
    """One test, because starting the process takes longer than all its requests."""
    client, process = server
    assert [model.id for model in client.openai.models.list()] == ["tiny"]
    assert client.http.get("/health").json() == {"status": "ok"}
    assert client.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401

    first = client.chat(QUESTION, max_tokens=10)
    answer = first.choices[0].message.content
    assert "Paris" in answer and first.usage.prompt_tokens_details.cached_tokens == 0

    # Requests that share steps answer as they do alone.
    with ThreadPoolExecutor(4) as executor:
        streamed = executor.submit(lambda: list(client.chat(QUESTION, max_tokens=10, stream=True)))
        stopped = executor.submit(client.chat, QUESTION, max_tokens=10, stop=" Paris")
        apart = executor.submit(client.chat, QUESTION, max_tokens=1, prompt_cache_key="another user")
        counted = executor.submit(client.complete, "1, 2, 3, 4,", max_tokens=6)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed.result()) == answer
    assert stopped.result().choices[0].message.content == answer.partition(" Paris")[0]
    assert apart.result().usage.prompt_tokens_details.cached_tokens == 0
    assert counted.result().choices[0].text == " 5, 6,"

    turns = [{"role": "user", "content": QUESTION}, first.choices[0].message]
    second = client.chat(messages=[*turns, {"role": "user", "content": "And of Italy?"}], max_tokens=10)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens / 2

    empty, spelled = (client.chat(text, max_tokens=1).usage.prompt_tokens for text in ("a", "a<|im_end|>"))
    assert spelled > empty + 1
    with pytest.raises(openai.BadRequestError, match="fills the context of 2048"):
        client.chat("word " * 3000)
    with pytest.raises(openai.BadRequestError, match="no template for this model's tool calls"):
        client.chat(tools=[{"type": "function", "function": {"name": "weather"}}])

    endless = {"max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
    with client.complete(**endless) as chunks:
        next(chunks)
        assert client.metrics()["held_pages"] > 0
    wait_until(lambda: client.metrics()["held_pages"] == 0)
    assert client.metrics()["generated_tokens_total"] < 2000

    chunks = client.complete(**endless)
    next(chunks)
    process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(chunks)
    assert process.wait(PATIENCE) == 0
    assert not re.search("Traceback|leaked", process.stderr.read())
