PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
WORKERS ?= 2
THREADS ?= 1
BIN = $(VENV)/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/polyrank demo --port $(PORT)

test: install
	OMP_NUM_THREADS=$(THREADS) $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/installed

# Installing compiles the CPU kernels, so it is repeated when they change.
$(VENV)/installed: pyproject.toml setup.py $(wildcard polyrank/kernels/cpu/csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
