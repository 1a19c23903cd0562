PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-triton-3.6 lint bench

demo: .venv/hf.installed
	$(BIN)/hybridattn compare kimi-linear-moe

test: .venv/dev.installed
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist worksteal

# The only release that has run on a card, and the one that our kernels have to repair.
test-triton-3.6: .venv/dev.installed .venv/triton-3.6/triton
	PYTHONPATH=.venv/triton-3.6 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 tests/gpu/test_repair.py \
		tests/gpu/test_plans.py tests/gpu/test_simulated.py tests/gpu/test_attention_compiles.py \
		-k 'repair or decode_variously or any_width or latents or training_grouped'

.venv/triton-3.6/triton: | $(BIN)/python
	$(BIN)/pip install --no-deps --target .venv/triton-3.6 triton==3.6.0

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
