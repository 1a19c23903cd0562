"""The Triton launchers of the convolution."""

from hybridattn.ops.conv.triton.backward import causal_conv1d_backward
from hybridattn.ops.conv.triton.forward import causal_conv1d, causal_conv1d_update

__all__ = ["causal_conv1d", "causal_conv1d_backward", "causal_conv1d_update"]
