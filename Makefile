# Each target sets up what it needs, in VENV or in a temporary folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find csrc tests -name '*.cu' -o -name '*.h' -o -name '*.cpp')
# Inductor would start a pool, and test the compiler's vector types, in each process of the tests.
ONE_CORE_EACH := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1
PYTEST := $(ONE_CORE_EACH) $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
# A second transformers, which shadows the environment's own and shares its torch.
NEWER := $(abspath $(VENV))/newer
TRANSFORMERS_TESTS := tests/test_docs.py tests/fxbackend/test_hugging_face.py \
	tests/generation/test_hybrids.py::test_the_report_has_the_site_or_names_the_loop \
	tests/patterns/test_expert_rules.py tests/generation/test_generate.py tests/generation/test_sampling.py \
	tests/lowering/passes/test_decoding.py::test_a_layer_is_five_dependent_launches \
	tests/lowering/passes/test_decoding.py::test_a_mixture_reads_its_chosen_experts_in_dependent_launches \
	$(addprefix tests/models/test_,zoo.py generate.py demo.py training.py::test_checkpoints)

.PHONY: demo test test-readme test-newer lint format release-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(PYTEST)

test-readme: $(VENV)/installed
	tests/release/readme_report.sh $(BIN)

test-newer: $(NEWER)/installed
	PYTHONPATH=$(NEWER) $(PYTEST) $(TRANSFORMERS_TESTS)
	PYTHONPATH=$(NEWER) tests/release/readme_report.sh $(BIN)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.mypy/sub $(BIN)/lint-imports --no-cache --no-logo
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

$(NEWER)/installed: constraints-newer.txt | $(VENV)/installed
	rm -rf $(NEWER)
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $(NEWER) \
		--constraint constraints-newer.txt transformers
	touch $@
