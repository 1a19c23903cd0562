"""How the drop-ins refuse what they cannot do."""

from typing import NoReturn


def refuse(option: str, advice: str) -> NoReturn:
    raise NotImplementedError(f"hybridattn does not have {option}: {advice}")


def refuse_unknown(keywords: dict[str, object]) -> NoReturn:
    """For what is left in `**kwargs`, which the original may drop without a word."""
    raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(keywords))}")
