"""Prints the installed vLLM's own requirements, without those that need a GPU or PyTorch's CUDA build."""

import re
from importlib.metadata import requires

LEFT_OUT = re.compile(
    r"torch|nvidia-|nvtx|PyNvVideoCodec|flashinfer|apache-tvm-ffi|tilelang|quack-kernels|tokenspeed-mla"
    r"|humming-kernels|fastsafetensors|instanttensor"
)

if __name__ == "__main__":
    for requirement in requires("vllm"):
        if "extra ==" not in requirement and not LEFT_OUT.match(requirement):
            print(requirement)
