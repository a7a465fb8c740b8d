PYTHON ?= python3
TORCH ?= torch==2.13.0
# The Triton that this torch's CUDA build requires, and those of the other supported releases of torch.
TRITON ?= 3.7.1
OTHER_TRITONS ?= 3.6.0 3.8.0
DEVICE ?= cuda
BIN := .venv/bin
C_SOURCES := $(wildcard engine/kernels/cpu/csrc/*)
ALL_C := $(C_SOURCES) $(wildcard tests/engine/kernels/cpu/*.c benchmarks/*.c)

.PHONY: demo test test-other-tritons lint format gpu-report

demo: .venv/.installed
	$(BIN)/python examples/demo.py $(MODEL)

# In the order of the files, the long tests of the engine start first and no core idles at the end.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

test-other-tritons: $(OTHER_TRITONS:%=.venv/triton-%)
	for folder in $^; do \
	  PYTHONPATH=$$folder $(BIN)/pytest -q tests/engine/kernels/gpu/test_compilation.py || exit; \
	done

# It installs nothing, so that it runs offline, with whichever Python has the dependencies.
gpu-report:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_report --device $(DEVICE) \
	  $(MODEL:%=--model %) $(DRAFT:%=--draft %) $(PEER:%=--peer %) $(PATIENCE:%=--patience %) \
	  $(if $(PARTS),--parts $(PARTS))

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
	$(BIN)/pip install --quiet 'triton==$(TRITON); sys_platform == "linux"'
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests read trl's collection of published chat templates and never import it.
.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps trl==1.20.0
	touch $@

.venv/triton-%: | .venv/.installed-dev
	$(BIN)/pip install --quiet --no-deps --target $@ triton==$*
