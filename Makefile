PYTHON ?= python3
# Installed first and by itself: left to another package, pip would pick the newest CUDA build.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
# Their dependencies, such as torchvision, are not needed and do not fit every build of torch.
WITHOUT_DEPENDENCIES := --no-deps --ignore-requires-python timm==1.0.32 emerging-optimizers==0.3.0 galore-torch==1.0 apollo-torch==1.0.3

# These pin versions that conflict with each other's, so each has an environment of its own.
TRAINERS := axolotl composer llamafactory opennmt ppo torchtune

.PHONY: demo test test-all test-trainers $(TRAINERS:%=test-%) test-kohya test-newest-torch test-tutorials lint docs generated bench gpu-check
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

# KOHYA is a checkout of sd-scripts, and PYTHON that of an environment which has its requirements and ravine's.
test-kohya:
	KOHYA=$(KOHYA) PYTHONPATH=src $(PYTHON) -m pytest -q tests/trainers/test_kohya.py

# What `pip install` gives today, a CUDA build of several gigabytes. These tests depend most on its version.
test-newest-torch:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade torch
	grep -v ^triton requirements-dev.txt | .venv-newest/bin/pip install --quiet --requirement /dev/stdin --editable .
	.venv-newest/bin/pip install --quiet $(WITHOUT_DEPENDENCIES)
	$(subst $(BIN),.venv-newest/bin,$(PYTEST)) $(addprefix tests/,contract checkpoints distributed engine fusion rules)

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

.venv/development: .venv/runtime requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	$(PIP) $(WITHOUT_DEPENDENCIES)
	touch $@

# The trainers pin another torch or need a GPU's packages, so they go in last and without their dependencies.
.venv-%/ready: pyproject.toml tests/trainers/environments/%.txt tests/trainers/environments/%.tools.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet $(TORCH)
	.venv-$*/bin/pip install --quiet --requirement $(word 2,$^) pytest hypothesis --editable .
	.venv-$*/bin/pip install --quiet --no-deps --requirement $(word 3,$^)
	touch $@
