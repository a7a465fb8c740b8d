PYTHON ?= python3
TORCH ?= torch==2.13.0
DEVICE ?= cuda
BIN := .venv/bin
C_SOURCES := $(wildcard engine/kernels/cpu/csrc/*)
ALL_C := $(C_SOURCES) $(wildcard tests/engine/kernels/cpu/*.c benchmarks/*.c)

.PHONY: demo test lint format gpu-report

demo: .venv/.installed
	$(BIN)/python examples/demo.py $(MODEL)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

# It installs nothing, so that it runs offline, with whichever Python has the dependencies.
gpu-report:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_report --device $(DEVICE) \
	  $(MODEL:%=--model %) $(DRAFT:%=--draft %) $(PEER:%=--peer %) $(PATIENCE:%=--patience %)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(ALL_C)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(ALL_C)

.venv/.installed: pyproject.toml setup.py $(C_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests read trl's collection of published chat templates and never import it.
.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps trl==1.20.0
	touch $@
