"""vLLM's class for Kimi Linear whose layers are pluggable. It is slow to import, so it is loaded late."""

from vllm.models.kimi_k3.amd.linear import KimiLinearForCausalLM
from vllm.models.kimi_k3.amd.mla import KimiK3MultiHeadLatentAttentionWrapper

from hybridattn.vllm.hooks import replace_layer
from hybridattn.vllm.latent import Latent

__all__ = ["KimiLinearForCausalLM"]

replace_layer(KimiK3MultiHeadLatentAttentionWrapper, Latent)
