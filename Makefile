PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EXTRAS := agentdojo,dask,inspect,mcp,nnsight,openai,peft,transformer-lens,dev,docs
VERDICTS := no_window no_window_seed2 no_window_seed3 thinking thinking_relocated thinking_off
REPORTS := no_window knee thinking

.PHONY: run reproduce references verdict steer reports defenses stress test lint gpu-check benchmark docs

# ARGS passes flags on, as in: make run ARGS="--max-states 60 --name larger"
run: $(VENV)/.run
	$(BIN)/probekit run $(ARGS)

# The reference experiment.
REPRODUCE := $(BIN)/probekit run experiments/no_window.toml --workers 2

reproduce: $(VENV)/.dask
	$(REPRODUCE) $(ARGS)
	$(BIN)/probekit compare activations/no_window activations/reproduced --out figures/reproduced/comparison

# The costly ceiling, on a subset. It enters no verdict.
references: $(VENV)/.dask
	$(REPRODUCE) --references ceiling --reference-states 16 --reference-positions 16 --continuations 4 $(ARGS)

# Recomputes the committed verdicts from their scores, without a model.
verdict: $(VENV)/.run
	for run in $(VERDICTS); do echo $$run; $(BIN)/python experiments/verdict.py activations/$$run || exit; done

steer: $(VENV)/.dask
	$(BIN)/probekit steer activations/reproduced --workers 2 --rollouts 2 $(ARGS)

# Draws the committed studies' reports again, from their committed results.
reports: $(VENV)/.run
	for run in $(REPORTS); do $(BIN)/probekit report activations/$$run || exit; done

# The probe's rollouts, the probe, then the comparison. A probe that exists is kept, since a
# comparison resumes only with the probe that it began with.
defenses: activations/defenses_probe/probe.json | $(VENV)/.run
	$(BIN)/probekit defend experiments/defenses.toml $(ARGS)

activations/defenses_probe/probe.json: | $(VENV)/.run
	$(BIN)/python experiments/defenses_probe.py activations/probe_states.jsonl
	$(BIN)/probekit capture experiments/defenses_probe.toml --states activations/probe_states.jsonl
	$(BIN)/probekit fit activations/probe_rollouts --out activations/defenses_probe

stress: $(VENV)/.run
	$(BIN)/probekit stress experiments/stress.toml $(ARGS)

# Two processes of one thread each: torch's threads slow each other down badly when they compete.
# Files keep their order, since xdist would leave those with few but long tests to one process at the end.
test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python $(if $(COVERAGE),-m slipcover) -m pytest \
		--numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/lint_writes.py

# A warning, such as a broken link, fails the build.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict $(ARGS)

# Checks agreement on a GPU and times it, with random weights and no network.
gpu-check: $(VENV)/.run
	$(BIN)/python -m experiments.gpu $(ARGS)

benchmark: $(VENV)/.run
	$(INSTALL) --editable ".[benchmark]"
	$(BIN)/python -m experiments.benchmark $(ARGS)

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dask: $(VENV)/.run
	$(INSTALL) --editable ".[dask]"
	touch $@

$(VENV)/.docs: $(VENV)/.run
	$(INSTALL) --editable ".[docs]"
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@
