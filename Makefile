PYTHON ?= python3
BIN := .venv/bin
VLLM_VENV ?= .venv-vllm
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test test-all test-triton-3.6 test-vllm lint bench

demo: .venv/hf.installed
	$(BIN)/hybridattn compare kimi-linear-moe

test: .venv/dev.installed
	$(PYTEST) -m 'not slow'

# Adds the tests that run in an interpreter or the simulator, compile, or download a model.
test-all: test
	$(PYTEST) -m slow

# The oldest release that we support, and the one that our kernels have to repair.
test-triton-3.6: .venv/dev.installed .venv/triton-3.6/triton
	PYTHONPATH=.venv/triton-3.6 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 tests/gpu/test_repair.py \
		tests/gpu/test_plans.py tests/gpu/test_simulated.py tests/gpu/test_attention_compiles.py \
		-k 'repair or decode_variously or any_width or latents or training_grouped or train_compressed'

.venv/triton-3.6/triton: | $(BIN)/python
	$(BIN)/pip install --no-deps --target .venv/triton-3.6 triton==3.6.0

# vLLM pins its own Numba, the oldest that we support, so the ops' forward passes are tested there too.
test-vllm: $(VLLM_VENV)/installed
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/pytest -q --confcutdir tests/vllm_host tests/vllm_host
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/pytest -q --backend cpu tests/ops/test_*_forward.py \
		tests/ops/test_state_pools.py tests/ops/test_index_topk.py tests/ops/test_write_cache.py

# vLLM's wheel on PyPI is built for CUDA. Without its GPU packages, it runs on a CPU.
$(VLLM_VENV)/installed: pyproject.toml tests/vllm_host/host_requirements.py
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --no-deps vllm==0.36.0
	$(VLLM_VENV)/bin/python tests/vllm_host/host_requirements.py > $(VLLM_VENV)/requirements.txt
	$(VLLM_VENV)/bin/pip install torch==2.13.0 triton pytest hypothesis -r $(VLLM_VENV)/requirements.txt --editable .
	touch $@

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench.installed
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/%.installed
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@
