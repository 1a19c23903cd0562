"""Runs the KDA, Gated DeltaNet, MLA and DSA layers of a transformers model on hybridattn's kernels."""

from hybridattn.hf.api import LayerStatus, PatchReport, patch, patch_report, unpatch

__all__ = ["LayerStatus", "PatchReport", "patch", "patch_report", "unpatch"]
