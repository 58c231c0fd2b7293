PYTHON ?= python3
BIN := .venv/bin
# These snapshot forks of pytest, which takes too long once it has imported every test and shares its cores.
ALONE := tests/capture/test_workers.py

.PHONY: demo test-fast test test-all lint quality simulation soak equivalence benchmark picture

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
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/exceptions.py
	$(BIN)/python benchmarks/scan.py
endif

picture: .venv/dev.installed
	$(BIN)/python benchmarks/picture.py docs/report.png

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml setup.py constraints.txt src/rollcage/capture/handler.c | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
