PYTHON ?= python3
BIN := .venv/bin
SETUP := .venv/.installed
DEV_SETUP := .venv/.installed-dev
# Tests start hundreds of processes, and without bytecode each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint format stubs check-stubs wheel

demo: $(SETUP)
	$(BIN)/kvstore demo

PYTEST := $(BIN)/pytest --numprocesses 4 --dist loadfile --ignore tests/engines --ignore tests/deploy

test: $(DEV_SETUP)
	$(PYTEST) -m 'not long'

test-long: $(DEV_SETUP)
	$(PYTEST) --no-loadscope-reorder -m long

lint: $(DEV_SETUP) check-stubs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(DEV_SETUP)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

STUBS_TO := .
stubs: $(DEV_SETUP)
	$(BIN)/python -m grpc_tools.protoc -I proto --python_out=$(STUBS_TO) --pyi_out=$(STUBS_TO) \
		proto/kvstore/v1/kvstore.proto

check-stubs: $(DEV_SETUP)
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) --no-print-directory stubs STUBS_TO=build/stubs
	diff -r -x '__*' build/stubs/kvstore/v1 kvstore/v1 || { echo "stale stubs: run make stubs"; exit 1; }

wheel: $(SETUP)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

$(SETUP): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(DEV_SETUP): $(SETUP)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

include make/*.mk
