PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint gpu

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/slicewise demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Without BENCHMARK, such as "DATA/matched.csv --masks DATA/masks.csv", it times phantoms.
gpu: setup
	$(BIN)/slicewise doctor --device cuda
	$(BIN)/pytest -k cuda --numprocesses 4
	$(BIN)/python scripts/benchmark.py $(BENCHMARK) --device cuda --quick --out gpu.md
