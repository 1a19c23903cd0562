"""The low-rank update of an adapter such as LoRA, for whole models on the CPU."""
