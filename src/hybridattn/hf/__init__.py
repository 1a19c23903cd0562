"""Runs a transformers model on hybridattn's kernels."""

from hybridattn.hf.api import LAYER_KINDS, LayerStatus, PatchReport, patch, patch_report, unpatch
from hybridattn.hf.migration import register_old_modules

__all__ = ["LAYER_KINDS", "LayerStatus", "PatchReport", "patch", "patch_report", "unpatch"]

register_old_modules()
