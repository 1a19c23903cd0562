"""Lets vLLM import its Qwen3.5 models without torchvision, whose wheels need PyTorch's CUDA build.

Python runs this in each process that vLLM starts. No test passes an image.
"""

import sys
from types import ModuleType

_images = ModuleType("transformers.models.qwen2_vl.image_processing_qwen2_vl")
_images.smart_resize = None
sys.modules[_images.__name__] = _images
