PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
JOBS ?= 2
OUTSIDE ?= ../refshard-outside
REAL_BUGS ?= ../refshard-real-bugs
LAUNCH ?= python
ROUNDS ?= 1
REPORT ?= build/gpu
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(TORCH)

.PHONY: run test test-long lint bench bench-turns sweep training-sweep op-db op-db-page mutants reproducers matrix versions training compare outside real-bugs races gpu fuzz setup

run: $(READY)
	$(BIN)/refshard conform

# A file's tests share warm ranks, so each file stays on one worker. The workers fill the cores, so none needs threads.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

test: $(READY)
	$(PYTEST) -m 'not long'

test-long: $(READY)
	$(PYTEST) -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	set -e; for file in tests/benchmarks/bench_*.py; do $(BIN)/python -m tests.benchmarks.$$(basename $$file .py); done

bench-turns: $(READY)
	$(BIN)/python -m tests.benchmarks.turns $(or $(OTHER),$(error OTHER must name another checkout))

sweep: $(READY)
	$(BIN)/python -m tests.sweep

# Resumes where it stopped.
training-sweep: $(READY)
	$(BIN)/python -m tests.training_sweep --jobs $(JOBS)

mutants: $(READY)
	$(BIN)/python -m tests.simulator.conformance.mutants

reproducers: $(READY)
	$(BIN)/python -m tests.reproducers

# Resumes where it stopped. With LAUNCH='torchrun --nproc-per-node 8', processes share the ops out.
op-db: $(READY)
	$(BIN)/$(LAUNCH) -m refshard_sim.conformance.op_db build/op-db --rounds $(ROUNDS)

op-db-page: op-db
	$(BIN)/python -m tests.op_db_page build/op-db

matrix: $(READY)
	$(BIN)/python -m tests.matrix

versions: $(READY)
	$(BIN)/python -m tests.versions

training: $(READY)
	$(BIN)/python -m tests.simulator.watch.training_matrix

compare: $(READY)
	seq $(JOBS) | xargs -P $(JOBS) -I {} $(BIN)/python -m tests.training.sweep --share {} $(JOBS)
	$(BIN)/python -m tests.training.resume_sweep

outside: $(READY)
	$(BIN)/python -m tests.outside $(OUTSIDE)

# Resumes where it stopped.
real-bugs: $(READY)
	$(BIN)/python -m tests.real_bugs $(REAL_BUGS)

races: $(READY)
	$(BIN)/python -m tests.races.fsdp_waits

# It installs nothing, so that it works offline. Without a venv here, $(PYTHON) must have torch.
gpu:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m tests.gpu $(REPORT) $(PARTS) $(if $(WHEELS),--wheels $(WHEELS))

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	set -e; for target in metadata record pickle safetensors; do \
		$(BIN)/python -m tests.storage.fuzzing $$target -max_total_time=60; done

setup: $(READY)

# An editable install holds a copy of the examples.
$(READY): pyproject.toml $(filter-out %/__pycache__,$(wildcard examples/*))
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'torch==$(TORCH)' --editable '.[torch,dev]'
	rm -f $(VENV)/.ready-*
	touch $@
