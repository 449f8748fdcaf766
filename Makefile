# Each target makes .venv and installs what it needs there, again whenever pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin
# pip compiles no bytecode here. Python does, for the few modules that get imported, and has to keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all fuzz targets lint tables

demo: .venv/demo.stamp
	$(BIN)/python -m convweld demo $(ARGS)

# Every worker loads PyTorch, and on a GPU holds a context of its own.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
test: .venv/dev.stamp
	$(PYTEST) -m "not slow" $(ARGS)

test-all: .venv/dev.stamp
	$(PYTEST) $(ARGS)

FUZZ_SECONDS ?= 3600
fuzz: .venv/dev.stamp
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/python -m pytest -n 3 -rP tests/fusion/test_random_programs.py tests/ops/norm/test_any_data.py $(ARGS)

targets: .venv/dev.stamp
	$(BIN)/python -m tests.support.every_tile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tables: .venv/demo.stamp
	$(BIN)/python -m convweld.bench.tables

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The dev extra includes the demo extra.
.venv/demo.stamp .venv/dev.stamp: .venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --no-compile -e ".[$*]"
	touch $(sort $@ .venv/demo.stamp)
