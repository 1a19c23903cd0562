"""Which models the plug-in takes from vLLM, and what it refuses. Nothing here imports vLLM."""

import os
from typing import Any, NamedTuple

SETTING = "HYBRIDATTN_VLLM"
KNOWN_RELEASE = "0.36"

MLA, SPARSE_MLA, KDA, GATED_DELTANET = "MLA", "sparse MLA", "KDA and MLA", "Gated DeltaNet"


class Architecture(NamedTuple):
    layers: str
    # The class with pluggable layers, for where vLLM would pick one that is tied to its GPU kernels.
    portable_class: str | None = None


_DEEPSEEK, _QWEN = "vllm.model_executor.models.deepseek_v2", "vllm.model_executor.models.qwen3_5"
ARCHITECTURES = {
    "DeepseekV2ForCausalLM": Architecture(MLA),
    "DeepseekV3ForCausalLM": Architecture(MLA),
    "DeepseekV32ForCausalLM": Architecture(SPARSE_MLA, f"{_DEEPSEEK}:DeepseekV3ForCausalLM"),
    "GlmMoeDsaForCausalLM": Architecture(SPARSE_MLA, f"{_DEEPSEEK}:GlmMoeDsaForCausalLM"),
    "KimiLinearForCausalLM": Architecture(KDA, "hybridattn.vllm.kimi:KimiLinearForCausalLM"),
    "Qwen3NextForCausalLM": Architecture(GATED_DELTANET),
    **{
        name: Architecture(GATED_DELTANET, f"{_QWEN}:{name}")
        for name in (
            "Qwen3_5ForCausalLM",
            "Qwen3_5MoeForCausalLM",
            "Qwen3_5ForConditionalGeneration",
            "Qwen3_5MoeForConditionalGeneration",
        )
    },
}


class Machine(NamedTuple):
    device: str  # "cpu", "cuda" for an NVIDIA GPU, or vLLM's name for any other
    capability: int = 0  # a GPU's, as 86 for sm_86
    cpu_kernels: bool = True  # whether this build of vLLM has its C++ attention kernels
    x86: bool = False
    avx512: bool = False
    amx: bool = False


class Decision(NamedTuple):
    takes: bool
    reason: str


def read_setting() -> str:
    setting = os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "on", "off"):
        raise ValueError(f"{SETTING} must be auto, on or off, not {setting!r}")
    return setting


def is_known_release(release: str) -> bool:
    return release.split(".")[:2] == KNOWN_RELEASE.split(".")


def why_needed(layers: str, machine: Machine, setting: str) -> str | None:
    """Why vLLM's own layers are not an option."""
    if setting == "on":
        return f"{SETTING}=on"
    if machine.device == "cpu" and (layers in (SPARSE_MLA, KDA) or not machine.cpu_kernels):
        return "this vLLM has no CPU kernel for them"
    if machine.device == "cuda" and layers == SPARSE_MLA and 80 <= machine.capability < 90:
        return f"vLLM has no kernel for them on sm_{machine.capability}"
    return None


def _measured_faster(layers: str, machine: Machine) -> bool:
    """vLLM's kernels for AMX (MLA) and AVX-512 (Gated DeltaNet) have not been measured, nor any on a GPU."""
    if machine.device != "cpu" or not machine.x86:
        return False
    return (layers == MLA and not machine.amx) or (layers == GATED_DELTANET and not machine.avx512)


def decide(layers: str, machine: Machine, setting: str, unsupported: list[str]) -> Decision:
    """An unsupported option leaves the layers to vLLM where it can run them, and is otherwise an error."""
    if machine.device != "cpu" and not (machine.device == "cuda" and machine.capability >= 80):
        unsupported = [*unsupported, "this device"]
    obstacle = f"does not support {', '.join(unsupported)}"
    if reason := why_needed(layers, machine, setting):
        if unsupported:
            raise ValueError(f"hybridattn has to run the {layers} layers ({reason}), but {obstacle}")
        return Decision(True, reason)
    if not _measured_faster(layers, machine):
        return Decision(False, f"vLLM has kernels for them here ({SETTING}=on overrides this)")
    if unsupported:
        return Decision(False, f"the plug-in {obstacle}")
    return Decision(True, "its kernels were measured faster than vLLM's on CPUs like this one")


def unsupported_options(layers: str, config: Any) -> list[str]:
    """Names what a `VllmConfig` asks for and the plug-in's layers cannot do."""
    cache, parallel, model = config.cache_config, config.parallel_config, config.model_config.hf_text_config
    cache_dtypes = ["auto", str(config.model_config.dtype).removeprefix("torch.")]
    if layers in (MLA, SPARSE_MLA):
        cache_dtypes.append("fp8_ds_mla")
    recurrent = layers in (KDA, GATED_DELTANET)
    kda = getattr(model, "linear_attn_config", None) or {}
    asked = {
        "speculative decoding": config.speculative_config is not None,
        "LoRA": config.lora_config is not None,
        "KV transfer or offloading": config.kv_transfer_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "micro-batching": parallel.use_ubatching,
        f"kv_cache_dtype={cache.cache_dtype}": cache.cache_dtype not in cache_dtypes,
        f"mamba_ssm_cache_dtype={cache.mamba_ssm_cache_dtype}": recurrent
        and cache.mamba_ssm_cache_dtype not in ("auto", "float32"),
        "ReplaySSM": cache.use_replayssm,
        # vLLM would leave the output head of these models unloaded.
        "tie_word_embeddings": not recurrent and model.tie_word_embeddings,
        "attention that is not causal": not getattr(model, "is_causal", True),
        "KDA with a full-rank gate": kda.get("use_full_rank_gate", False),
        "attention residuals": getattr(model, "attn_res_block_size", None) is not None,
        "MLA with an output gate": getattr(model, "mla_use_output_gate", False),
        "sparse MLA beside KDA": getattr(model, "dsa_config", None) is not None,
    }
    return [name for name, is_asked in asked.items() if is_asked]
