"""The Triton launchers of attention."""

from hybridattn.ops.attention.triton.backward import attend_backward
from hybridattn.ops.attention.triton.forward import attend

__all__ = ["attend", "attend_backward"]
