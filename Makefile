PYTHON ?= python3
BIN := .venv/bin
# The release that the CPU figures were measured with. Any from 2.11 works: make test TORCH=torch
TORCH ?= torch==2.13.0
# The release that the census describes.
TRANSFORMERS ?= transformers==5.27.1

# The least releases that pyproject.toml allows.
OLDEST := "numpy==1.26.*" numba==0.68.0 torch==2.11.0 numba-cuda==0.30.4 "transformers==5.17.*" "matplotlib==3.8.*"
COMMA := ,
PYTEST := pytest -q -n auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-all test-fast test-vision test-latest test-oldest test-cuda12 test-arm test-windows census lint test-models bench gpu-check

demo: .venv/.core
	$(BIN)/python examples/demo.py

# Many tests start a process, and each would compile the source again where Python keeps no bytecode.
test: .venv/.test
	$(BIN)/python -m compileall -q fastpe kernels
	$(BIN)/$(PYTEST)

test-all: .venv/.test
	$(BIN)/$(PYTEST) -m "not models"

test-fast: .venv/.test
	$(BIN)/$(PYTEST) -m "not (models or thorough or ptx or gpu or slow)"

# $(call separately,NAME,WHAT TO INSTALL,WHAT TO TEST), in an environment and a cache of its own.
define separately
	$(PYTHON) -m venv .venv-$(1)
	.venv-$(1)/bin/python -m pip install -q --upgrade --upgrade-strategy eager $(2)
	FASTPE_CACHE_DIR=.venv-$(1)/kernels .venv-$(1)/bin/$(PYTEST) $(3)
endef

# `patch` on diffusers and timm. timm needs PyPI's build of torch, which is several GB.
test-vision: .venv-vision/.done
	.venv-vision/bin/$(PYTEST) tests/hf/test_vision.py

.venv-vision/.done: pyproject.toml
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/python -m pip install -q -e ".[test-vision]" "$(TRANSFORMERS)"
	touch $@

# The first two download several GB each.
test-latest:
	$(call separately,latest,-e ".[test$(COMMA)cuda13]",$(TESTS))

test-oldest:
	$(call separately,oldest,-e ".[test-without-jax]" $(OLDEST),$(TESTS))

test-cuda12:
	$(call separately,cuda12,-e ".[cuda12]" pytest-xdist hypothesis ml_dtypes,tests/cuda/test_execution.py)

# Under emulation. Each result must meet the contract, and have the bits that this machine gives.
test-arm test-windows: test-%: .venv/.test
	$(BIN)/python -m tests.platforms.check > .venv/native.txt
	bash tests/platforms/$*.sh > .venv/$*.txt
	diff .venv/native.txt .venv/$*.txt

# After a new release of transformers, diffusers or timm.
census: .venv/.test .venv-vision/.done
	$(BIN)/python -m census
	.venv-vision/bin/python -m census.vision

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Downloads about 1 GB of models, and needs the program espeak-ng.
test-models: .venv/.test .venv/.examples
	$(BIN)/pytest -q -m models

bench: .venv/.bench
	$(BIN)/fastpe bench --suite --json bench/results
	$(BIN)/python bench/page.py

# Installs nothing: PYTHON must have the cuda13 or cuda12 extra, PyTorch, pytest, hypothesis, mpmath
# and ml_dtypes. Without pytest-xdist, the tests may run out of time.
gpu-check:
	$(PYTHON) bench/gpu_check.py $(GPU_CHECK)

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.%: .venv/.core
	$(BIN)/python -m pip install -q -e ".[$*]" "$(TORCH)" "$(TRANSFORMERS)"
	touch $@
