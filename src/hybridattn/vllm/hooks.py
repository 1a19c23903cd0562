"""Installs the plug-in's layers and its configuration changes in vLLM."""

import logging
from functools import cache
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.platforms import CpuArchEnum, current_platform

from hybridattn import __version__
from hybridattn.vllm import LOG, policy
from hybridattn.vllm.delta import KimiDelta, QwenDelta
from hybridattn.vllm.grouped import GroupedBackend
from hybridattn.vllm.latent import Latent

# The key in `additional_config` that marks a model as taken. That dictionary reaches every worker, and is
# part of the key of vLLM's compile cache, so a graph compiled with stock layers is never loaded for ours.
TAKEN = "hybridattn"


@cache
def install() -> None:
    for name, (layers, portable_class) in policy.ARCHITECTURES.items():
        if portable_class and policy.why_needed(layers, this_machine(), policy.read_setting()):
            ModelRegistry.register_model(name, portable_class)
    replace_layer(MultiHeadLatentAttentionWrapper, Latent)
    replace_layer(KimiGatedDeltaNetAttention, KimiDelta)
    replace_layer(QwenGatedDeltaNetAttention, QwenDelta)
    replace_layer(SparseAttnIndexer, torch.nn.Identity)  # It is never called, but would ask for DeepGEMM.
    _join_platform(type(current_platform))


@cache
def this_machine() -> policy.Machine:
    if current_platform.is_cuda():
        capability = current_platform.get_device_capability()
        return policy.Machine("cuda", capability.to_int() if capability else 0)
    if not current_platform.is_cpu():
        return policy.Machine(current_platform.device_name)
    current_platform.import_kernels()
    return policy.Machine(
        "cpu",
        cpu_kernels=hasattr(torch.ops._C, "cpu_attention_with_kv_cache"),
        x86=current_platform.get_cpu_architecture() == CpuArchEnum.X86,
        avx512=torch.cpu._is_avx512_supported(),
        amx=torch.cpu._is_amx_tile_supported(),
    )


def _is_taken() -> bool:
    """Whether the model that is being built is ours to run."""
    config = get_current_vllm_config_or_none()
    return (
        config is not None
        and isinstance(config.additional_config, dict)
        and TAKEN in config.additional_config
    )


def replace_layer(stock: type, ours: type) -> None:
    """Has vLLM build `ours` in place of `stock` in the models that are taken.

    vLLM's registry holds one class for all models, so what is registered makes the choice as it is built.
    """
    name = stock.__name__
    if name in op_registry_oot:  # Another plug-in has it, as those of other hardware do.
        return

    class Chooser(stock):
        def __init__(self, *args: Any, **options: Any) -> None:
            self.__class__ = ours if _is_taken() else stock
            type(self).__init__(self, *args, **options)

    op_registry_oot[name] = Chooser


def _join_platform(platform: Any) -> None:
    """vLLM has no extension point for the platform's rules or, on a CPU, for its choice of back end."""
    stock_update, stock_backend = platform.check_and_update_config, platform.get_attn_backend_cls
    platform_log = logging.getLogger("vllm.platforms.cpu")

    def check_and_update_config(config: Any) -> None:
        if not _take_if_wanted(config):
            return stock_update(config)
        # The CPU platform switches these off for the sake of its own MLA kernel, and logs that it has.
        scheduler, pages = config.scheduler_config, config.cache_config
        chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        caching, block_size = pages.enable_prefix_caching, pages.block_size
        pages.enable_prefix_caching = caching and not current_platform.is_cpu()
        platform_log.addFilter(_is_not_about_mla)
        try:
            stock_update(config)
        finally:
            platform_log.removeFilter(_is_not_about_mla)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunking
        pages.enable_prefix_caching, pages.block_size = caching, block_size

    def get_attn_backend_cls(*args: Any, **options: Any) -> str:
        if _is_taken() and not this_machine().cpu_kernels:
            return f"{GroupedBackend.__module__}.{GroupedBackend.__name__}"
        return stock_backend(*args, **options)

    platform.check_and_update_config = staticmethod(check_and_update_config)
    platform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)


def _is_not_about_mla(record: logging.LogRecord) -> bool:
    return "MLA" not in record.getMessage()


def _take_if_wanted(config: Any) -> bool:
    """Decides for a `VllmConfig`, says so, and prepares the configuration of a model that is taken."""
    model = config.model_config
    if model is None or model.architecture not in policy.ARCHITECTURES or model.using_transformers_backend():
        return False
    layers = policy.ARCHITECTURES[model.architecture].layers
    if layers == policy.MLA and hasattr(model.hf_text_config, "index_topk"):
        layers = policy.SPARSE_MLA
    unsupported = policy.unsupported_options(layers, config)
    if layers != policy.GATED_DELTANET and not model.use_mla:
        unsupported.append("VLLM_MLA_DISABLE")
    takes, reason = policy.decide(layers, this_machine(), policy.read_setting(), unsupported)
    line = f"runs the {layers} layers" if takes else f"leaves the {layers} layers to vLLM"
    init_logger(LOG.name).info_once("hybridattn %s: %s", line, reason)
    if takes:
        config.additional_config = {**config.additional_config, TAKEN: __version__}
        config.cache_config.mamba_ssm_cache_dtype = "float32"
        # A step's metadata is built anew on the host, which a replayed graph would not see.
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    return takes
