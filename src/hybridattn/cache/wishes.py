"""Where a prompt should leave checkpoints, and what each is worth."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

# Ranks.
BET = 0  # Some request might resume here.
LIKELY = 1  # The next request of a conversation resumes here, unless it drops or edits some tokens.
ANCHOR = 2  # The one checkpoint that a conversation must keep. It lies before the opener of its answer.

_LONGEST_OPENER, _NAMESPACES = 2048, 64


class Wish(NamedTuple):
    """What a checkpoint is worth."""

    rank: int
    provisional: bool = False  # It becomes a bet when its sequence fills another page.
    shared: bool = False  # It serves many conversations, so no turn of one supersedes it.


class Fork(NamedTuple):
    """Where a prompt diverges from the cached pages, as at the end of a common system prompt."""

    pages: int
    branches: int  # how many different continuations earlier sequences had from there


class _Ending(NamedTuple):
    prompt_length: int
    tokens: np.ndarray
    opener: int


class Openers:
    """A chat template ends each prompt with an opener for the answer, which the next turn may drop.

    The cache knows no template, so it takes the common ending of the last two prompts as the opener.
    """

    def __init__(self) -> None:
        self._endings: OrderedDict[Hashable, _Ending] = OrderedDict()

    def measure(self, prompt: np.ndarray, namespace: Hashable) -> int:
        """The likely length of `prompt`'s opener. One namespace's prompts show nothing of another's."""
        tokens, opener = prompt[: -_LONGEST_OPENER - 1 : -1].copy(), 0  # backwards
        last = self._endings.pop(namespace, None)
        if last is not None:
            common = min(len(tokens), len(last.tokens))
            differences = (tokens[:common] != last.tokens[:common]).nonzero()[0]
            opener = differences.item(0) if len(differences) else common
            if opener == common and len(prompt) == last.prompt_length:  # A repeated prompt tells nothing.
                opener = last.opener
        self._endings[namespace] = _Ending(len(prompt), tokens, opener)
        if len(self._endings) > _NAMESPACES:
            self._endings.popitem(last=False)
        return opener


def anchor_of(length: int, opener: int, page_size: int) -> int:
    """The number of pages before a prompt's anchor. The opener is assumed to be at least a page long."""
    return max((length - max(opener, page_size)) // page_size, 1)


def prompt_wishes(length: int, anchor: int, fork: Fork, page_size: int, interval: int) -> dict[int, Wish]:
    """The checkpoints that a prompt asks for, by the pages before them."""
    last = length // page_size
    # Bets, in case the opener is longer than measured. Further back, the regular checkpoints serve.
    distances = [2, 3, *(2**power for power in range(2, last.bit_length()))]
    wishes = {last - distance: Wish(BET) for distance in distances if distance * page_size < interval}
    wishes |= dict.fromkeys((fork.pages, min(anchor + 1, last), last - 1, last), Wish(LIKELY))
    if fork.branches > 1:  # A single other branch may only be an answer that the template dropped.
        wishes[fork.pages] = Wish(ANCHOR, shared=True)
    return wishes | {anchor: Wish(ANCHOR)}
