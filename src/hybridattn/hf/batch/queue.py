"""The replays of one forward pass, which wait so that they can run back to back.

Python that runs between two layers finds nothing in the processor's caches, since the weights have passed
through them. With the replays put off to the last layer, all the layers' Python runs together instead.
"""

from typing import Any

from torch import Tensor

from hybridattn.ops.common.tape import Tape, run_tapes


class Queue:
    """Tapes that are bound to their tensors, and have yet to run.

    Attributes:
        last_layer: if set, replays may wait until this layer, because nothing else sees their results.
    """

    def __init__(self) -> None:
        self.last_layer: Any = None
        self._waiting: list[tuple[Tape, tuple[Tensor, ...]]] = []

    def add(self, tape: Tape, given: tuple[Tensor, ...]) -> bool:
        """Takes over a tape's lock, which the caller holds. Returns whether the tape takes these tensors."""
        try:
            fits = tape.bind(given)
        except BaseException:
            tape.lock.release()
            raise
        if fits:
            self._waiting.append((tape, given))
        else:
            tape.lock.release()
        return fits

    def finish(self) -> None:
        """Runs all that waits. Later replays run at once, since any code may have run before them."""
        self.last_layer = None
        if waiting := self._waiting:
            self._waiting = []
            try:
                run_tapes(waiting)
            finally:
                for tape, _ in waiting:
                    tape.lock.release()
