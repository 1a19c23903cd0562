"""Random inputs and measures of error, shared by `hybridattn check`, the tests and the benchmarks."""
