PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EXTRAS := agentdojo,dask,inspect,mcp,nnsight,openai,transformer-lens,dev

.PHONY: run test lint benchmark

# ARGS passes flags on, as in: make run ARGS="--max-states 60 --name larger"
run: $(VENV)/.run
	$(BIN)/probekit run $(ARGS)

# Two processes of one thread each: torch's threads slow each other down badly when they compete.
test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.run
	$(INSTALL) --editable ".[benchmark]"
	$(BIN)/python -m experiments.benchmark $(ARGS)

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@
