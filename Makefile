PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow lint benchmark

demo: .venv/core
	$(BIN)/stageline demo $(DEMO)

test: .venv/test
	$(PYTEST) -m "not slow"

test-slow: .venv/test
	$(PYTEST) -m slow

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python tools/benchmark.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
