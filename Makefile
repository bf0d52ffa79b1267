PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
WORKERS ?= 2
THREADS ?= 1
BIN = $(VENV)/bin
# Several dependencies bring plugins that no test uses. pytest would import them, and rewrite their packages' assertions.
PLUGINS = --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest

.PHONY: demo test lint install install-serving gpu-kit

demo: install-serving
	$(BIN)/polyrank demo --port $(PORT)

test: install
	OMP_NUM_THREADS=$(THREADS) $(BIN)/pytest $(PLUGINS) --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gpu-kit:
	$(PYTHON) scripts/gpu_kit.py pack

# The kernels compile while the dependencies download.
install:
	@$(MAKE) --no-print-directory --jobs 2 $(VENV)/has-package $(VENV)/has-dev-dependencies

install-serving:
	@$(MAKE) --no-print-directory --jobs 2 $(VENV)/has-package $(VENV)/has-serving-dependencies

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Installing the package compiles the CPU kernels, so it is repeated when they change.
$(VENV)/has-package: pyproject.toml setup.py $(wildcard polyrank/kernels/cpu/csrc/*) | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --no-deps --editable .
	touch $@

$(VENV)/has-%-dependencies: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python scripts/install.py $*
	touch $@
