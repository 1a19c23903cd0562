"""`hybridattn serve`: loads a checkpoint, and serves it until a signal."""

import gc
import ipaddress
import signal
from typing import Any

import typer

from hybridattn.cli import loading
from hybridattn.cli.job import CommandError
from hybridattn.engine import Engine
from hybridattn.server import Server, Settings, bind


def serve(
    name: str,
    address: tuple[str, int],
    settings: Settings,
    *,
    dtype: str | None,
    device: str,
    prompt_lookup: int,
    **sizes: Any,
) -> None:
    try:
        listener = bind(*address)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot listen on {address[0]}, port {address[1]}: {error}") from error
    with listener:
        place = loading.choose_device(device)
        model = loading.load_model(name, loading.choose_dtype(dtype, place), place)
        tokenizer = _load_tokenizer(name)
        if prompt_lookup:
            model.generation_config.prompt_lookup_num_tokens = sizes["max_drafts"] = prompt_lookup
        try:
            engine = Engine(model, **sizes)
        except (ValueError, MemoryError) as error:
            raise CommandError(f"cannot serve {name}: {error}") from error
        server = Server(engine, tokenizer, listener, settings)
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            typer.echo(
                "hybridattn: there is no --api-key, so whoever reaches this address can use it", err=True
            )
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: server.stop())
        gc.freeze()  # A full collection would walk all of PyTorch and transformers in the middle of a step.
        room = f"{engine.max_sequences} answers at once, in a context of {engine.max_length} tokens"
        try:
            server.run(
                lambda: typer.echo(f"Serving {settings.model_name} at {server.url}/v1 ({room})", err=True)
            )
        finally:
            gc.unfreeze()  # Triton's bindings would report frozen objects as leaks at exit.


def _load_tokenizer(name: str) -> Any:
    tokenizer = loading.load_tokenizer(name)
    # Without its files, transformers makes a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise CommandError(f"cannot load the tokenizer of {name}: the server needs its tokenizer.json")
    return tokenizer
