PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt

# The index to take torch from, such as that of PyTorch's CPU build. The rest comes from pip's own.
TORCH_INDEX ?=
ifeq ($(TORCH_INDEX),)
BEFORE_INSTALL = @printf '%s\n' \
	"Installing into $(VENV). On Linux, the first install fetches about 3 GB of CUDA libraries." \
	"For torch's far smaller CPU build, stop and add TORCH_INDEX=URL, as README.md says."
else
BEFORE_INSTALL = $(INSTALL) --no-deps --index-url "$(TORCH_INDEX)" torch
endif

PEERS = .venv-peers
# Left to itself, the libmf package builds without vector code, which would flatter us.
LIBMF_FLAGS = -O3 -march=native -mavx -fopenmp -DUSEAVX -DUSEOMP

.PHONY: run test test-gpu lint bench

run: $(VENV)/.installed  ## Train on the demo data, list similar items, and recommend
	$(BIN)/mf-torch train
	$(BIN)/mf-torch similar "Space Opera 1" -n 5
	$(BIN)/mf-torch recommend 1 -n 5 --explain

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

test-gpu: $(VENV)/.installed-dev  ## The GPU tests and the benchmark, on a real GPU
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	MF_TORCH_TEST_GPU=1 $(BIN)/python -m pytest -m gpu
	$(INSTALL) --quiet --requirement benchmarks/requirements-gpu.txt
	$(BIN)/python -m benchmarks --only gpu-sgd gpu-ials gpu-commands --threads $$(nproc) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed $(PEERS)/.installed  ## ARGS=--quick, or ARGS="--ratings FILE"
	$(BIN)/python -m benchmarks --peers $(PEERS)/bin/python $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BEFORE_INSTALL)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BEFORE_INSTALL)
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(PEERS)/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	CFLAGS="$(LIBMF_FLAGS)" CXXFLAGS="$(LIBMF_FLAGS)" LDFLAGS=-fopenmp \
		$(PEERS)/bin/pip install --quiet --no-cache-dir --no-binary libmf libmf==0.9.2
	touch $@
