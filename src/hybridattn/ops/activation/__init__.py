"""The activation of a gated MLP whose projections are called one by one, on the CPU."""
