PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/core
	$(BIN)/stageline demo $(DEMO)

test: .venv/test
	$(BIN)/pytest -q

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
