"""Allocating an op's results."""

from functools import partial

import torch

# An empty tensor with another's shape, dtype and device, but contiguous whatever its strides.
dense_like = partial(torch.empty_like, memory_format=torch.contiguous_format)
