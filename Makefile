PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PANDAS_3 := .venv/pandas-3

.PHONY: demo test test-slow test-pandas-3 test-all lint bench install

demo: $(INSTALLED)
	$(BIN)/flower-secure simulate --noise distributed --min-sites 5 --colluders 1 --rounds 25
	$(BIN)/flower-secure study examples/study/plan.toml --data simulations/data/nhanes.csv --out out/study
	@echo
	@echo "The model's report: $(CURDIR)/out/report.html"
	@echo "The study's report: $(CURDIR)/out/study/report.html"

test: $(INSTALLED)
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist worksteal

# These mostly wait for Flower's polls, so three fit on two cores. A file's tests share a SuperLink.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --numprocesses 3 --dist loadfile

# A plain install gets pandas 3, but lifelines holds .venv below it. So it is laid over .venv.
test-pandas-3: $(INSTALLED) $(PANDAS_3)
	PYTHONPATH=$(CURDIR)/$(PANDAS_3) $(BIN)/python -c 'import pandas; assert pandas.__version__[0] == "3"'
	PYTHONPATH=$(CURDIR)/$(PANDAS_3) $(BIN)/pytest -m 'not slow' --numprocesses 2 --dist worksteal \
		tests/tables tests/analyses

$(PANDAS_3): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ 'pandas>=3,<4'

test-all: test test-slow test-pandas-3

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
