PYTHON ?= python3
# Installed first and by itself: left to another package, pip would pick the newest CUDA build.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# These pin versions that conflict with each other's, so each has an environment of its own.
TRAINERS := axolotl composer llamafactory opennmt ppo torchtune

.PHONY: demo test test-all test-trainers $(TRAINERS:%=test-%) test-tutorials lint docs generated bench gpu-check
.PRECIOUS: .venv-%/ready

demo: .venv/runtime
	$(BIN)/ravine compare

# The simulated device cannot be unregistered, so its tests run by themselves.
test: .venv/development
	$(PYTEST)
	$(PYTEST) tests/simulated_device

test-all: .venv/development
	$(PYTEST) -m ""
	$(PYTEST) -m "" tests/simulated_device

test-trainers: $(TRAINERS:%=test-%)

$(TRAINERS:%=test-%): test-%: .venv-%/ready
	OMP_NUM_THREADS=1 .venv-$*/bin/pytest -q tests/trainers/test_$*.py

# Two of them download a small pretrained model.
test-tutorials: .venv/development
	$(BIN)/pytest -q -m "" tests/test_docs.py -k tutorial

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

# A broken link is a warning, and a warning fails the build.
docs: .venv/development
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

# The type stub, llm-foundry's entry points and the pinned interface, from the rules' declarations.
generated: .venv/development
	$(BIN)/python tests/test_generated.py
	$(PIP) --no-deps --editable .
	$(BIN)/python tests/test_interface.py > tests/interface.txt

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

# The last four's dependencies, such as torchvision, are not needed and do not fit every build of torch.
.venv/development: .venv/runtime requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps --ignore-requires-python timm==1.0.32 emerging-optimizers==0.3.0 galore-torch==1.0 apollo-torch==1.0.3
	touch $@

# The trainers pin another torch or need a GPU's packages, so they go in last and without their dependencies.
.venv-%/ready: pyproject.toml tests/trainers/environments/%.txt tests/trainers/environments/%.tools.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet $(TORCH)
	.venv-$*/bin/pip install --quiet --requirement $(word 2,$^) pytest hypothesis --editable .
	.venv-$*/bin/pip install --quiet --no-deps --requirement $(word 3,$^)
	touch $@
