# Each target sets up what it needs in .venv. Only Python 3.11 or later is required.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-arm64 parity lint docs reference bench

demo: .venv/core
	$(BIN)/cpu-tbe demo

test: .venv/dev
	$(PYTEST) --ignore tests/parity -m 'not slow'

test-slow: .venv/dev
	$(PYTEST) --ignore tests/parity -m slow

# Emulated, so it is too slow for CI.
ARM64_TESTS ?= $(addprefix tests/,graph/test_functions.py graph/test_passes.py graph/test_int8.py graph/test_network.py embedding/test_lookup.py formats)
test-arm64:
	PYTHON=$(PYTHON) tests/on_arm64.sh $(ARM64_TESTS)

parity: .venv/peers
	$(PYTEST) tests/parity

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual as a site, in build/site. A broken link fails it.
docs: .venv/dev
	$(BIN)/mkdocs build --strict

reference: .venv/dev
	$(BIN)/python docs/tools/generate_reference.py

bench: .venv/peers
	$(BIN)/cpu-tbe bench lookup

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/core

# FBGEMM 1.9.0's CPU wheel runs a slow reference loop, so it is no yardstick. TorchRec asks for the CUDA
# build of FBGEMM, so it comes without its dependencies, and those that it does need are listed here.
.venv/peers: .venv/dev
	$(BIN)/python -m pip install --quiet torch==2.13.0 fbgemm-gpu-cpu==1.8.0 torchmetrics tensordict iopath pyre-extensions tqdm
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	$(BIN)/python -m pip install --quiet onnxscript torch-rechub==0.9.0 faiss-cpu
	touch $@
