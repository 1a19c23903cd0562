"""The `hybridattn` command. PyTorch loads only once there is work for it, so that `--help` is instant."""

import json
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import hybridattn
from hybridattn.cli import inputs
from hybridattn.cli.job import CommandError, Job
from hybridattn.cli.output import printable
from hybridattn.cli.presets import DEFAULT_PRESET, PRESETS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Allocator(StrEnum):
    fair = "fair"
    default = "default"


class KernelBackend(StrEnum):
    cpu = "cpu"
    triton = "triton"


AsJson = Annotated[bool, Option("--json", help="Print the results as JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"hybridattn {hybridattn.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Kimi Delta Attention, Multi-head Latent Attention and sparse MLA at hardware speed."""


@app.command()
def compare(
    model: Annotated[
        str,
        Argument(help=f"A hub id, a local folder, or a preset with random weights: {', '.join(PRESETS)}."),
    ] = DEFAULT_PRESET,
    prompt: Annotated[
        str | None, Option(help="A text to score and to continue.", show_default="random tokens")
    ] = None,
    text_file: Annotated[Path | None, Option(readable=False, help="The same, from a file.")] = None,
    encoding: Annotated[str, Option(help="Of the text file.")] = "utf-8",
    chat: Annotated[bool, Option("--chat", help="Send the text as a user's message in a chat.")] = False,
    new_tokens: Annotated[int, Option(min=1, max=2**16, help="The longest continuation.")] = Job.new_tokens,
    tokens: Annotated[
        int | None,
        Option(
            min=1,
            max=2**24,
            help="Prompt length, or how much of a text to use.",
            show_default="the preset's, or 1024",
        ),
    ] = None,
    batch: Annotated[int, Option(min=1, max=2**16, help="Prompts at once.")] = 1,
    steps: Annotated[int, Option(min=1, max=2**16, help="Decode steps to time.")] = Job.steps,
    dtype: Annotated[
        Dtype | None, Option(help="Of the weights.", show_default="bfloat16 where it is fast, else float32")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    allocator: Annotated[
        Allocator, Option(help="'fair' keeps freed memory, which spares stock its page faults.")
    ] = Allocator.fair,
    max_memory: Annotated[
        float | None, Option(min=0, help="Stop a run past this many GB of RAM.", show_default="what is free")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            help="Largest relative RMS error of the logits.",
            show_default="1e-3; in 16 bits, from stock's own error",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a transformers model stock and patched; compare logits, perplexity, speed and peak memory."""
    from hybridattn.cli import comparison, comparison_view

    if tokens is None:
        tokens = PRESETS[model].tokens if model in PRESETS else Job.tokens
    try:
        inputs.check_model(model)
        job = Job(
            model=model,
            tokens=tokens,
            batch=batch,
            steps=steps,
            dtype=dtype and dtype.value,
            device=device,
            allocator=allocator.value,
            max_memory_gb=max_memory,
            tolerance=tolerance,
            text=inputs.choose_text(model, prompt, text_file, encoding, chat),
            chat=chat,
            new_tokens=new_tokens,
        )
        result = comparison.compare(job)
    except CommandError as error:
        _refuse(error)
    _print_json(result) if as_json else comparison_view.show(result)
    raise typer.Exit(int(result["agree"] is False))


@app.command()
def check(
    backend: Annotated[
        KernelBackend | None, Option(help="Only this back end.", show_default="all that are available")
    ] = None,
    dtype: Annotated[Dtype | None, Option(help="Only this dtype.", show_default="all")] = None,
    gradients: Annotated[bool, Option(help="Check the backward kernels too.")] = True,
    as_json: AsJson = False,
) -> None:
    """Run each op on each available back end against the float64 reference."""
    from hybridattn.cli import self_check

    dtypes = [choice.value for choice in Dtype if dtype in (None, choice)]
    try:
        result = self_check.check(backend and backend.value, dtypes, gradients=gradients)
    except CommandError as error:
        _refuse(error)
    _print_json(result) if as_json else self_check.show(result)
    raise typer.Exit(int(not result["passed"]))


@app.command()
def serve(
    model: Annotated[str, Argument(help="A hub id or a local folder.")],
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="HYBRIDATTN_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    name: Annotated[str | None, Option(help="What requests call the model.", show_default="MODEL")] = None,
    dtype: Annotated[
        Dtype | None, Option(help="Of the weights.", show_default="bfloat16 where it is fast, else float32")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    max_length: Annotated[
        int | None,
        Option(min=2, help="The most tokens of a prompt and its answer.", show_default="the model's"),
    ] = None,
    max_sequences: Annotated[
        int | None, Option(min=1, help="Answers that run at once.", show_default="from the free memory")
    ] = None,
    pages: Annotated[
        int | None, Option(min=1, help="Of the cache.", show_default="from the free memory")
    ] = None,
    fp8_cache: Annotated[bool, Option("--fp8-cache", help="Store latent rows in FP8.")] = False,
    prompt_lookup: Annotated[
        int, Option(min=0, max=64, help="Tokens to guess from the prompt in a step.")
    ] = 0,
    max_queue: Annotated[int, Option(min=0, help="Answers that may wait. More get status 429.")] = 256,
    max_body_bytes: Annotated[int, Option(min=1, help="A larger request gets status 413.")] = 4 * 2**20,
    grace: Annotated[
        float, Option(min=0, max=86400, help="Seconds for answers to finish after SIGTERM.")
    ] = 5,
    log_requests: Annotated[bool, Option("--log-requests", help="Print a line for each request.")] = False,
) -> None:
    """Serve a transformers model over OpenAI's HTTP API."""
    try:
        inputs.check_model(model)
        if model in PRESETS:
            raise CommandError(f"the preset {model} has random weights and no tokenizer; serve a checkpoint")
        if api_key == "":
            raise CommandError("the API key is empty")
        if not all(map(find_spec, ("transformers", "fastapi", "uvicorn", "prometheus_client"))):
            raise CommandError("serve needs its extra: pip install 'hybridattn[serve]'")
        from hybridattn.cli import serving

        serving.serve(
            model,
            (host, port),
            serving.Settings(name or model, api_key, max_queue, max_body_bytes, grace, log_requests),
            dtype=dtype and dtype.value,
            device=device,
            prompt_lookup=prompt_lookup,
            max_length=max_length,
            max_sequences=max_sequences,
            pages=pages,
            fp8=fp8_cache,
        )
    except CommandError as error:
        _refuse(error)


def _print_json(result: dict[str, Any]) -> None:
    typer.echo(json.dumps(result, indent=2, allow_nan=False))


def _refuse(error: CommandError) -> NoReturn:
    typer.echo(f"hybridattn: {printable(' '.join(str(error).split()))}", err=True)
    raise typer.Exit(2)
