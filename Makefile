PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint registry

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Packs fibench/catalog/ into definitions/, solutions/, workloads/ and blob/. Unlike `init --force`,
# it also drops the workloads that the catalog no longer has.
registry: .venv/installed
	fresh=$$(mktemp -d) && $(BIN)/fibench init $$fresh && cp -r $$fresh/* . && rm -r $$fresh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
