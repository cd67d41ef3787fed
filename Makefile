PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs platforms bench

demo: .venv/installed
	$(BIN)/tileknn demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in build/site. A broken link or anchor fails it.
docs: .venv/installed-docs
	$(BIN)/zensical build --clean --strict

# Several hosts, SLURM and ARM, on Debian. See docs/reference/platforms.md.
platforms: .venv/installed-dev
	.ci/check-platforms $(BIN)/pytest

# scikit-learn-intelex is timed too where it is installed: $(BIN)/pip install -e ".[intel]"
bench: .venv/installed-dev .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ .venv/installed
