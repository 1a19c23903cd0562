"""The `hybridattn` command. PyTorch loads only once there is work for it, so that `--help` is instant."""

import json
from enum import StrEnum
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


def _print_json(result: dict[str, Any]) -> None:
    typer.echo(json.dumps(result, indent=2, allow_nan=False))


def _refuse(error: CommandError) -> NoReturn:
    typer.echo(f"hybridattn: {printable(' '.join(str(error).split()))}", err=True)
    raise typer.Exit(2)
