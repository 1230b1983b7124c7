PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format setup pins

# A simulated fleet through the real proxy and pipeline. Ctrl-C ends it.
demo: .venv/runtime.stamp
	$(BIN)/fleetmeter demo $(ARGS)

# Some of them: make test ARGS=tests/streams
# Many tests wait for a server or a timeout, so it takes more processes than cores to keep two cores busy.
test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

setup: .venv/dev.stamp

# Brings constraints.txt in line with pyproject.toml. To take newer versions too: make pins ARGS=--upgrade
pins: $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.15 --quiet --no-annotate \
		--custom-compile-command "make pins" --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Fleetmeter needs Python 3.15 or newer. Name one: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/runtime.stamp
