"""Prompt lookup: guesses that a sequence goes on as it did when its last few tokens appeared before."""

from array import array

_BYTES = array("i").itemsize


class Lookup:
    """Drafts for one growing sequence."""

    def __init__(self, drafts: int, longest_match: int) -> None:
        self._drafts, self._longest_match = drafts, longest_match
        self._text = bytearray()  # the tokens, which Python can then search at the speed of memory

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """What followed the latest of the longest matches."""
        text, count = self._text, min(self._drafts, most)
        text += array("i", tokens[len(text) // _BYTES :]).tobytes()
        for size in range(min(self._longest_match, len(tokens) - 1), 0, -1):
            ending = text[-size * _BYTES :]
            found = text.rfind(ending, 0, len(text) - _BYTES)
            while found > 0 and found % _BYTES:  # The match straddles tokens.
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found >= 0:
                # A match near the end is a loop, which is guessed to go round again.
                sequel = tokens[found // _BYTES + size : found // _BYTES + size + count]
                return (sequel * count)[:count]
        return []
