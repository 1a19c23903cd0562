"""How the drop-ins refuse what they cannot do."""

from typing import NoReturn


def refuse(option: str, advice: str) -> NoReturn:
    raise NotImplementedError(f"hybridattn does not have {option}: {advice}")


def refuse_unknown(keywords: dict[str, object]) -> NoReturn:
    """Raises for any keyword left in `**kwargs`, which the original library may silently ignore."""
    raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(keywords))}")
