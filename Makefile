PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PANDAS_3 := .venv/pandas-3
OLDEST_FLOWER := .venv/flower-1.40

.PHONY: demo test test-slow test-pandas-3 test-oldest-flower test-all lint bench install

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

# The drop-in, the consortium's network and one run on Ray, with the oldest Flower laid over .venv.
test-oldest-flower: export PYTHONPATH := $(CURDIR)/$(OLDEST_FLOWER)
test-oldest-flower: $(INSTALLED) $(OLDEST_FLOWER)
	$(BIN)/python -c 'import flwr; assert flwr.__version__.startswith("1.40.")'
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist worksteal \
		tests/strategies tests/clients/test_mod.py tests/consortium/test_network.py
	$(BIN)/pytest tests/simulations/launch/test_engine.py

$(OLDEST_FLOWER): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ 'flwr==1.40.*'

test-all: test test-slow test-pandas-3 test-oldest-flower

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
# pip compiles what it installs, but not an editable package.
	$(BIN)/python -m compileall -q flower_secure clients simulations strategies
	touch $@
