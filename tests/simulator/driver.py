"""A stand-in for the CUDA driver: kernels compile for an absent GPU, and a function takes their launches."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}


@contextmanager
def stand_in_gpu(architecture, launch):
    """Sends each launch to `launch(binary, blocks, arguments)`. All before that is Triton's own code."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    from hybridattn.backends.triton import device
    from hybridattn.backends.triton.launch import KINDS_SEEN
    from hybridattn.backends.triton.plans import forget_plans

    def run(binary, blocks, _y, _z, _stream, _function, _packed, _metadata, _enter, _exit, *arguments):
        launch(binary, blocks, arguments)

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    KINDS_SEEN.clear()  # Each kind of call is new to this GPU.
    forget_plans()
    with (
        patch.object(CompiledKernel, "run", run),
        patch.object(CompiledKernel, "_init_handles", lambda _: None),
        patch.object(device, "STAND_IN", device.Device(architecture, SHARED_MEMORY[architecture])),
        patch("hybridattn.ops.common.dispatch.triton_takes_cpu_tensors", lambda: True),
    ):
        yield driver
