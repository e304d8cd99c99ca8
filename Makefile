PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow test-all lint bench install

demo: $(INSTALLED)
	$(BIN)/flower-secure simulate

test: $(INSTALLED)
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist worksteal

# These mostly wait for Flower's polls, so three fit on two cores. A file's tests share a SuperLink.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --numprocesses 3 --dist loadfile

test-all: test test-slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/check_source.py

# All benchmarks, or some: make bench ONLY='packed lattice'
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
