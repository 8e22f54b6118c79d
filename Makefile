PYTHON ?= python3
# Installed first and by itself: left to another package, pip would pick the newest CUDA build.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-all test-composer lint bench gpu-check

demo: .venv/runtime
	$(BIN)/ravine compare

# The simulated device cannot be unregistered, so its tests run by themselves.
test: .venv/development
	$(PYTEST)
	$(PYTEST) tests/simulated_device

test-all: .venv/development
	$(PYTEST) -m ""
	$(PYTEST) -m "" tests/simulated_device

test-composer: .venv-composer/ready
	OMP_NUM_THREADS=1 .venv-composer/bin/pytest -q tests/integrations/test_composer.py

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: .venv/development
	$(BIN)/ravine bench

# Installs nothing: it runs with the machine's own Python, torch, Triton and NumPy.
gpu-check:
	PYTHONPATH=src:tests:$$PYTHONPATH $(PYTHON) -m gpu_check $(ARGS)

.venv/runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) $(TORCH)
	$(PIP) --constraint requirements-dev.txt --editable .
	touch $@

# timm's dependency torchvision is not needed for its optimizers, and does not fit every build of torch.
.venv/development: .venv/runtime requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps timm==1.0.32
	touch $@

# Composer and llm-foundry pin an older torch, so they go in last and without their dependencies.
.venv-composer/ready: pyproject.toml requirements-composer.txt
	$(PYTHON) -m venv .venv-composer
	.venv-composer/bin/pip install --quiet $(TORCH)
	.venv-composer/bin/pip install --quiet --requirement requirements-composer.txt --editable .
	.venv-composer/bin/pip install --quiet --no-deps mosaicml==0.32.1 llm-foundry==0.22.0 mosaicml-streaming==0.12.0
	touch $@
