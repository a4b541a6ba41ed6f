# Each target sets up what it needs in .venv. Building takes a C++20 compiler with OpenMP.
PYTHON ?= python3
# The torch requirement to install first: the release that the tests and figures were run with.
TORCH ?= torch==2.13.0
VENV ?= .venv
OUT ?= pyzsl-demo

BIN := $(VENV)/bin
# One process and one thread for each core: threads that wait for each other would waste it.
PYTEST := PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest \
	-n auto --dist loadfile --no-loadscope-reorder
# Without the editable install's hook (-S), through which all of the checkout would count as pyzsl.
LINT_IMPORTS = PYTHONPATH=$(wildcard $(VENV)/lib/*/site-packages) $(BIN)/python -S $(BIN)/lint-imports
LOWEST := build/lowest
LOWEST_TESTS := tests/data tests/report tests/cli/test_commands.py tests/cli/test_pretrained.py \
	tests/zeroshot/test_storage.py
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
BUILT_FROM := pyproject.toml CMakeLists.txt csrc/cuda/cuda.cmake $(filter csrc/%,$(NATIVE))

.PHONY: demo test test-all test-lowest lint docs format bench release clean

demo: $(VENV)/.installed
	$(BIN)/pyzsl demo --out $(OUT)

# The quick tests, for use while editing.
test: $(VENV)/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

# Every test. ARGS='-m slow' leaves out those of `make test`.
test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

# The tests that lean on other libraries, with the lowest releases that pyproject.toml allows.
test-lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest -n auto --dist loadfile \
		-W ignore::DeprecationWarning -k 'not test_demo' $(LOWEST_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(LINT_IMPORTS)
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

format: $(VENV)/.dev
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/.dev
	$(BIN)/pytest bench $(ARGS)

release: test-all
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' scripts/check-release

clean:
	rm -rf build dist $(VENV)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(BUILT_FROM)
	$(BIN)/pip install --quiet --editable . --config-settings=build-dir=build/editable
	touch $@

$(VENV)/.dev: $(VENV)/.torch $(BUILT_FROM)
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings=build-dir=build/editable
	touch $@ $(VENV)/.installed

$(LOWEST)/.installed: $(VENV)/.dev scripts/install-lowest
	$(BIN)/python scripts/install-lowest $(LOWEST)
	touch $@
