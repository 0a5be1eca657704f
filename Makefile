PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint check constraints

demo: .venv/installed
	$(BIN)/alambique demo

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pin what .venv holds now. Local tags such as +cpu go, so that the pins hold on every platform.
constraints:
	$(BIN)/pip list --format freeze --exclude alambique --exclude pip | sed 's/+.*//' > constraints.txt
