# Every target sets up what it needs, in .venv and .tools. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
GPUS := $(shell nvidia-smi -L 2>/dev/null)

# The CPU build of torch pins no triton, and the Triton interpreter's fixes depend on its version.
ifeq ($(GPUS),)
TORCH ?= torch==2.13.0 triton==3.7.1
else
TORCH ?= torch==2.13.0
endif

NEWEST_TORCH := 2.16.0
NEWEST := .tools/torch-$(NEWEST_TORCH)

.PHONY: llama-server demo schema test test-newest test-pretrained test-slow test-tools lint

demo: .venv/.installed
	$(BIN)/kernelopt demo

# GPU tests run one at a time, since gate 4 refuses a GPU that is shared. The others often wait
# for a server or a timeout, so it takes three at a time to fill two cores.
test: test-tools
	$(if $(GPUS),$(BIN)/pytest -m gpu $(PYTEST_FLAGS))
	$(BIN)/pytest -m "not slow$(if $(GPUS), and not gpu)" -n 3 --dist loadgroup $(PYTEST_FLAGS)

test-slow: test-tools
	$(BIN)/pytest -m "slow and not gpu" -n 3 --dist loadgroup $(PYTEST_FLAGS)

# The graph rewrites on three pretrained models. It downloads 900 MB, and compiles C++ for minutes.
test-pretrained: .venv/.installed-dev
	$(BIN)/pytest tests/runtime/graph/pretrained.py $(PYTEST_FLAGS)

# The kernels that the newest torch writes for a GPU, and an upgrade to it. It needs no GPU, but a
# CUDA build of 5.5 GB.
test-newest: $(NEWEST)/.installed .venv/.installed
	KERNELOPT_TEST_OLDER_PYTHON=$(BIN)/python $(NEWEST)/bin/pytest \
		tests/engine/codegen/cuda_kernels tests/upgrade/two_torches.py $(PYTEST_FLAGS)

$(NEWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --disable-pip-version-check torch==$(NEWEST_TORCH) pytest pytest-xdist --editable .
	@touch $@

test-tools: .venv/.installed-dev
	-PYTHON=$(BIN)/python scripts/install-test-tools.sh

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: .venv/.installed
	$(BIN)/kernelopt schema > docs/kernelopt.schema.json

# The agents against a real endpoint with a tiny model. It needs micromamba, and takes minutes.
llama-server: .venv/.installed-dev .tools/llama/bin/llama-server .tools/smollm2.gguf
	$(BIN)/pytest -s tests/llama/check.py

.tools/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama --channel conda-forge 'llama.cpp=*=cpu*'

.tools/smollm2.gguf: | .venv/.installed-dev
	$(BIN)/pip install --quiet --upgrade --target .tools/gguf gguf huggingface-hub safetensors
	PYTHONPATH=.tools/gguf $(BIN)/python tests/llama/convert.py $@.partial
	mv $@.partial $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("kernelopt needs Python 3.11 or newer: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check $(TORCH) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check $(TORCH) --editable '.[dev]'
	@touch $@ .venv/.installed
