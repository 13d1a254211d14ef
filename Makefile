PYTHON ?= python3
# sae-bench needs NumPy 1, which has no build for today's Python.
PEER_PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: demo test test-gpu lint peers

demo: .venv/installed
	$(BIN)/isotrope demo

test: .venv/installed
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -m 'not gpu' --numprocesses auto --maxprocesses 4 --dist loadfile

test-gpu: .venv/installed
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -m gpu --numprocesses 4 --junitxml gpu-tests.xml

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The libraries that benchmarks/ runs beside isotrope. They need two environments.
peers: .peers/trainers/installed .peers/saebench/installed

.peers/%/installed: benchmarks/peers/%.txt
	$(PEER_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	# Its pins conflict with SAELens's, and its trainers need none of them.
	$(if $(filter trainers,$*),$(@D)/bin/python -m pip install --quiet --no-deps dictionary-learning==0.1.0)
	# Unused, and it fails to import beside a CPU build of torch.
	$(@D)/bin/python -m pip uninstall --quiet --yes torchvision
	touch $@
