PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Modules are compiled when they are first imported, which is far quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint demo test-servers test-slow bench

.venv/ready: setup.cfg .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --editable ".[dev]"
	touch $@

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

demo: .venv/ready
	$(BIN)/python tools/demo.py

test-servers: .venv/ready
	$(BIN)/pytest -q -m servers

test-slow: .venv/ready
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

bench: .venv/ready
	$(BIN)/python -m tools.bench --out .bench/results
