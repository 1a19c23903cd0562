"""Drop-ins for flash-linear-attention, which follow fla-core 0.6.2. See docs/migrating.md."""

from hybridattn.compat.fla.conv import ShortConvolution, causal_conv1d, causal_conv1d_update
from hybridattn.compat.fla.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from hybridattn.compat.fla.gate import fused_gdn_gate, fused_kda_gate
from hybridattn.compat.fla.norm import FusedRMSNormGated, FusedRMSNormSwishGate, rms_norm_gated

chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule

__all__ = [
    "FusedRMSNormGated",
    "FusedRMSNormSwishGate",
    "ShortConvolution",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_gdn_gate",
    "fused_kda_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
    "rms_norm_gated",
]
