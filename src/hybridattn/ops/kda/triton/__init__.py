"""The Triton launchers of the delta rule."""

from hybridattn.ops.kda.triton.backward import kda_backward
from hybridattn.ops.kda.triton.forward import kda, kda_update

__all__ = ["kda", "kda_backward", "kda_update"]
