# Each target sets up what it needs in .venv. Pass flags on with FLAGS="--epochs=3".
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow test-gpu test-cluster test-docs lint docs

train: .venv/installed
	$(BIN)/python -m trainer --model=cifar_cnn --towers=2 $(FLAGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses=4 --dist=worksteal $(FLAGS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -q -m 'slow and not gpu' -n auto --maxprocesses=4 --dist=worksteal $(FLAGS)

# Real cards take one test at a time, as each run wants them to itself.
test-gpu: .venv/installed-dev
	$(BIN)/python -m pytest -q -m gpu $(if $(shell nvidia-smi -L 2> /dev/null),,-n 2 --dist=worksteal) $(FLAGS)

test-cluster: .venv/installed-dev
	$(BIN)/python -m benchmarks.cluster_soak $(FLAGS)
	$(BIN)/python -m scripts.check_slurm

test-docs: .venv/installed-dev
	$(BIN)/python -m scripts.run_doc_examples

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# The layers are checked on the package as a wheel has it, with its four folders in one.
	rm -rf build/layers && mkdir -p build/layers && cp -R trainer build/layers
	cp -R configs input models build/layers/trainer
	cd build/layers && $(CURDIR)/$(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

docs: .venv/installed
	$(BIN)/python -m scripts.flag_reference > docs/flags.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
