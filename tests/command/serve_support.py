"""A real server on 127.0.0.1 for a tiny Qwen3.5, whose answers a test can dictate and hold up."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import openai
import tokenizers
import torch
import transformers
from hf_models import build
from prometheus_client.parser import text_string_to_metric_families

from hybridattn.engine import Engine
from hybridattn.server import Server, Settings, bind

KEY, CONTEXT, PATIENCE = "a-key-for-tests", 600, 60
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System comes first.') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call><function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}</parameter>"
    "{% endfor %}</function></tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}"
)


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


class DirectedEngine(Engine):
    """Keeps its requests, says `script` if there is one, and steps only while `going` is set."""

    def __init__(self):
        self.tokenizer, self.going = byte_tokenizer(), threading.Event()
        model = build("qwen3_5", vocab_size=len(self.tokenizer))
        super().__init__(model, max_sequences=2, max_length=CONTEXT, pages=256, page_size=16)
        self.reset()

    def reset(self):
        self.script, self.requests = None, []
        self.going.set()

    def submit(self, prompt, **options):
        if (script := self.script) is not None:

            def dictate(ids, scores):
                if isinstance(script, Exception):
                    raise script
                token = self.tokenizer.encode(script + "<|im_end|>")[ids.shape[1] - len(prompt)]
                return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(token), 0)

            options["logits_processor"] = [dictate]
        self.requests.append(super().submit(prompt, **options))
        return self.requests[-1]

    def step(self):
        assert self.going.wait(PATIENCE)
        return super().step()


class Clients:
    """OpenAI's client, and a plain one for what that cannot send."""

    def __init__(self, url, key=KEY):
        self.url = url
        self.http = httpx2.Client(
            base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=PATIENCE, trust_env=False
        )
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def chat(self, content="Hi", **options):
        messages = [{"role": "user", "content": content}]
        return self.openai.chat.completions.create(**{"model": "tiny", "messages": messages} | options)

    def complete(self, prompt="Hi", **options):
        return self.openai.completions.create(**{"model": "tiny", "prompt": prompt} | options)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            " ".join([sample.name.removeprefix("hybridattn_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


@contextmanager
def running(engine, **settings):
    """Yields the clients, the server, and the future of its `run`."""
    server = Server(engine, engine.tokenizer, bind("127.0.0.1", 0), Settings("tiny", KEY, **settings))
    ready, clients = threading.Event(), Clients(server.url)
    with ThreadPoolExecutor(1) as executor, clients.http:
        ran = executor.submit(server.run, ready.set)
        try:
            assert ready.wait(PATIENCE)
            yield clients, server, ran
        finally:
            engine.going.set()
            server.stop()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
