"""Reads and checks what the user named, before any worker is started."""

from pathlib import Path

from hybridattn.cli.job import CommandError
from hybridattn.cli.presets import PRESETS


def check_model(name: str) -> None:
    """Refuses a path that leads to no folder, which transformers would call a bad hub id."""
    if name in PRESETS or Path(source_of(name)).is_dir():
        return
    if Path(source_of(name)).exists():
        raise CommandError(f"{name} is a file; name the folder that holds the model's config.json")
    # A hub id is NAME or OWNER/NAME.
    if name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1:
        raise CommandError(f"the folder {name} does not exist")


def source_of(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~/") else name


def choose_text(model: str, prompt: str | None, path: Path | None, encoding: str, chat: bool) -> str | None:
    """The text to compare on, or None for random tokens."""
    if prompt is None and path is None:
        if chat:
            raise CommandError("--chat needs --prompt or --text-file")
        return None
    if prompt is not None and path is not None:
        raise CommandError("give --prompt or --text-file, not both")
    if model in PRESETS:
        raise CommandError(
            f"the preset {model} has random weights and no tokenizer; a text needs a checkpoint"
        )
    return (
        _checked("the prompt", prompt or "") if path is None else _checked(str(path), _read(path, encoding))
    )


def _read(path: Path, encoding: str) -> str:
    try:
        # Any line end becomes "\n". A byte-order mark is no part of the text.
        return path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CommandError(
            f"{path} is not {encoding} text; if it is text in another encoding, "
            "name that with --encoding, such as utf-16 or cp1252"
        ) from None
    except LookupError:
        raise CommandError(f"--encoding {encoding} is no text encoding that Python knows") from None


def _checked(name: str, text: str) -> str:
    if not text.strip():
        raise CommandError(f"{name} is empty")
    if "\0" in text or not any(letter.isprintable() and not letter.isspace() for letter in text):
        raise CommandError(f"{name} holds binary data, not text; if it is UTF-16, add --encoding utf-16-le")
    try:
        text.encode()
    except UnicodeError:  # Python keeps an argument's undecodable bytes as lone surrogates.
        raise CommandError(f"{name} holds bytes that are not text") from None
    return text
