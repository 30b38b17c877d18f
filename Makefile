PYTHON ?= python3
BIN := .venv/bin
# The release that the CPU figures were measured with. Any from 2.11 works: make test TORCH=torch
TORCH ?= torch==2.13.0

.PHONY: demo test test-fast lint test-models bench gpu-check

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-fast: .venv/.test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not (models or ptx or gpu or slow)"

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Downloads about 1 GB of models, and needs the program espeak-ng.
test-models: .venv/.test .venv/.examples
	$(BIN)/pytest -q -m models

bench: .venv/.bench
	$(BIN)/fastpe bench --suite --json bench/results/cpu.json
	$(BIN)/python bench/page.py

# Installs nothing: PYTHON must have numba-cuda, CuPy, PyTorch, pytest, hypothesis, mpmath, ml_dtypes.
gpu-check:
	$(PYTHON) bench/gpu_check.py $(GPU_CHECK)

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.%: .venv/.core
	$(BIN)/python -m pip install -q -e ".[$*]" "$(TORCH)"
	touch $@
