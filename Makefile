PYTHON ?= python3
BIN := .venv/bin
# Each core gets a worker with one torch thread. A file's tests stay on one worker, so its fixtures are built once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --dist loadfile
# These take about a minute on 2 cores, and need neither llama.cpp nor a download.
QUICK := tests/api tests/config tests/data tests/muon tests/runs tests/schedules tests/stored \
	tests/trainer/test_loss.py tests/trainer/test_training.py tests/logits/test_distillation.py \
	tests/decide/test_deciding.py tests/release/test_folder.py

.PHONY: demo test quick lint paths check constraints

demo: .venv/installed
	$(BIN)/alambique demo

test: .venv/installed
	$(PYTEST)

quick: .venv/installed
	$(PYTEST) -m 'not outside' $(QUICK)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compare every training and inference path with transformers' own layers, offline.
paths: .venv/installed
	$(BIN)/python benchmarks/accelerator.py --device cpu --small

check: lint test paths

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pin what .venv holds now. Local tags such as +cpu go, so that the pins hold on every platform.
constraints:
	$(BIN)/pip list --format freeze --exclude alambique --exclude pip | sed 's/+.*//' > constraints.txt
