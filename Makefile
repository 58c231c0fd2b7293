PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard src/rollcage/capture/*.c)
# These snapshot forks of pytest, which takes too long once it has imported every test and shares its cores.
ALONE := tests/capture/test_workers.py
# These libraries need torchvision, and Mosaic needs an old NumPy and transformers, so they get another environment.
APART := $(addprefix tests/libraries/test_,litdata.py mosaic.py timm.py transformers.py)

.PHONY: demo test-fast test test-all test-apart test-neighbors lint quality simulation soak equivalence benchmark picture

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test-fast: .venv/dev.installed
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest -m 'smoke or not (processes or thorough)'

test: CHOICE := not thorough
test test-all: .venv/dev.installed
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest $(ALONE)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal --ignore $(ALONE) -m '$(CHOICE)'

test-all: test-apart test-neighbors

test-apart: .venv/apart.ready
	.venv/apart/bin/python -m pytest $(APART)

# PyPI has no build of the sampler that PyG's NeighborLoader needs, but conda-forge has.
ifeq ($(shell command -v micromamba),)
test-neighbors:
	@echo "The tests of PyG's NeighborLoader are left out, because micromamba is not installed."
else
test-neighbors: .venv/neighbors.ready
	.venv/neighbors/bin/python -m pytest tests/libraries/test_pyg.py
endif

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

quality: .venv/dev.installed
	$(BIN)/python -m tests.quality.suite

simulation: .venv/dev.installed
	$(BIN)/python -m tests.simulation $(OPTIONS)

soak: .venv/dev.installed
	$(BIN)/python -m tests.soak $(OPTIONS)

equivalence: .venv/dev.installed
	$(BIN)/python -m tests.equivalence $(OPTIONS)

# With options, only the comparison: make benchmark OPTIONS='--workloads token-dicts --loaders torch rollcage'
benchmark: .venv/benchmark.installed
	$(BIN)/python benchmarks/throughput.py $(OPTIONS)
ifndef OPTIONS
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/slow_samples.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/exceptions.py
	$(BIN)/python benchmarks/scan.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/deadlocks.py
	$(BIN)/python benchmarks/copy_on_read.py
endif

picture: .venv/dev.installed
	$(BIN)/python benchmarks/picture.py docs/report.png

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: $(SOURCES) constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

.venv/apart.ready: $(SOURCES) tests/libraries/requirements.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/apart
	.venv/apart/bin/python -m pip install --quiet --requirement tests/libraries/requirements.txt --editable .
	@touch $@

.venv/neighbors.ready: $(SOURCES) | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/neighbors --override-channels --channel conda-forge \
		python=3.11 pip pytorch-cpu pytorch_scatter pytorch_sparse=0.6.18
	.venv/neighbors/bin/python -m pip install --quiet hypothesis pytest pytest-timeout torch-geometric==2.8.1 --editable .
	@touch $@
