PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install run test test-slow lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# make run ARGS='--config my.yaml train.workers=2'
run: install
	$(BIN)/python jobs/build.py $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
