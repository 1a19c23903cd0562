"""What the patches around the attention layers share."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.hf.allowed import weights_obstacle
from hybridattn.hf.patches import Patch
from hybridattn.ops.linear.api import product_dtype


class Block(Patch):
    """A patch that tries a CPU kernel. Stock code costs little more here, so it runs without a warning."""

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """The module's result, or None if stock code must run."""
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            return super().__call__(*args, **kwargs)
        forward = type(module).forward
        if args and type(args[0]) is Tensor and args[0].is_cpu and forward is self.stock_forward:
            result = self.attempt(module, *args, **kwargs)
            if result is not None:
                return result
        return forward(module, *args, **kwargs)

    def status(self, module: Any) -> str | None:
        if any(not (weight.is_cpu or weight.is_meta) for weight in module.parameters()):
            return "PyTorch's own kernels serve it on this device"
        return self.why_stock(module) or weights_obstacle(module)


def inference_dtype(*tensors: Tensor) -> torch.dtype | None:
    """`product_dtype`, for kernels that have no gradient."""
    dtype = product_dtype(*tensors)
    return None if dtype and torch.is_grad_enabled() and any(x.requires_grad for x in tensors) else dtype
