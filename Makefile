# Each target sets up what it needs, in VENV or in a temporary folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find csrc tests -name '*.cu' -o -name '*.h' -o -name '*.cpp')
# Inductor would start a pool, and test the compiler's vector types, in each process of the tests.
ONE_CORE_EACH := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1

.PHONY: demo test lint format release-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(ONE_CORE_EACH) $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/installed
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES)

release-check:
	PYTHON=$(PYTHON) tests/release/check.sh

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(wildcard csrc/cpu/* csrc/host/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[demo,test,lint]'
	touch $@
