"""Starts vLLM's PyPI wheel, which is built for CUDA, on a CPU. Import this before vLLM."""

import gc
import os
import runpy
from contextlib import contextmanager
from unittest.mock import patch

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    # These keep it from contacting any other host.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    PYTHONPATH=os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])),
)

import torch

runpy.run_path(os.path.join(os.path.dirname(__file__), "sitecustomize.py"))

# The one C++ op that vLLM's CPU worker cannot start without. It binds memory to a NUMA node.
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)


class Worker:
    """vLLM mixes this into each worker, which makes every process import this module."""

    def describe(self):
        """The classes of the model's modules, and whether it runs compiled."""
        modules = list(self.model_runner.model.modules())
        ours = {type(m).__name__ for m in modules if type(m).__module__.startswith("hybridattn")}
        compiled = any(getattr(m, "do_not_compile", True) is False for m in modules)
        return sorted(ours), compiled


@contextmanager
def engine(folder, **options):
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "max_model_len": 1024,
        "kv_cache_memory_bytes": 256 << 20,
        "gpu_memory_utilization": 0.1,
        "compilation_config": {"custom_ops": ["none"]},
        "worker_extension_cls": "host.Worker",
        "disable_log_stats": False,
    }
    # A compiled engine warms up with made-up steps. This host cannot run their grammar or their top-k.
    with (
        patch("vllm.v1.worker.gpu.structured_outputs.StructuredOutputsWorker.apply_grammar_bitmask"),
        patch.object(SamplingParams, "for_sampler_warmup", lambda: SamplingParams(temperature=0)),
    ):
        llm = LLM(model=str(folder), **{**defaults, **options})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()
        torch.compiler.reset()
        gc.collect()
