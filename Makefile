PYTHON ?= python3
VENV ?= .venv
# Installed only where PYTHON has no PyTorch.
TORCH ?= torch==2.13.0
OLDEST ?= .venv-oldest
VLLM_VENV ?= build/venv-vllm
VISION ?= build/vision
ARM ?= build/arm
ARM_TESTS ?= tests/backends/cpu tests/runtime/test_cpu.py tests/gemm/test_results.py tests/serving/test_paged.py \
	tests/ops/test_sizes.py tests/ops/test_gradients.py tests/ops/test_short_queries.py
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 8

BIN := $(VENV)/bin
# Each worker has a core, and further threads would only spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)
BLUEPRINT := examples/blueprints/gemma2.toml
SETUP := "$(PYTHON)" scripts/environment.py $(VENV) --torch "$(TORCH)"
# The first import writes a module's bytecode. Without it, each process of the tests would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest test-transformers test-vision test-vllm test-arm lint docs
.NOTPARALLEL:

demo: $(VENV)/.ready
	$(BIN)/attnkit emit $(BLUEPRINT) --target gfx942 --head-dim 128 --dtype bfloat16 -o build/demo
	$(BIN)/attnkit run $(BLUEPRINT) --simulate gfx942
	$(BIN)/attnkit run $(BLUEPRINT)

test: $(VENV)/.ready-test
	$(PYTEST) --quick

test-all: $(VENV)/.ready-test
	$(PYTEST)

test-oldest: $(OLDEST)/.pinned
	PYTHONPATH="$(CURDIR)" OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest $(PYTEST_FLAGS) --quick

test-transformers: $(VENV)/.ready-test
	$(PYTEST) tests/compat/sweep_transformers.py

test-vision: $(VENV)/.ready-test $(VISION)/.ready
	PYTHONPATH="$(VISION)" $(PYTEST) tests/compat/test_patch.py

test-vllm: $(VLLM_VENV)/.engine
	$(VLLM_VENV)/bin/python -m pytest tests/vllm_engine

test-arm: $(ARM)/python
	PYTHONPATH="$(CURDIR)" OMP_NUM_THREADS=1 $(ARM)/python -m pytest --quick -m "not gpu" \
		-k "not interpret and not simulate" $(ARM_TESTS)

lint: $(VENV)/.ready-lint
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	$(BIN)/python scripts/private_names.py
	$(BIN)/python -c "from importlinter.cli import lint_imports_command as run; run()"

docs: $(VENV)/.ready-docs
	$(BIN)/python -m mkdocs build

$(VENV)/.ready: pyproject.toml
	$(SETUP)
	@touch $@

$(VENV)/.ready-%: pyproject.toml
	$(SETUP) --extra $*
	@touch $@

# torchvision's compiled operators load only beside the build of PyTorch that they were made for, and no test uses them.
$(VISION)/.ready: | $(VENV)/.ready-test
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $(VISION) \
		diffusers timm torchvision requests urllib3 idna charset_normalizer certifi importlib_metadata zipp
	: > $(VISION)/torchvision/_meta_registrations.py
	@touch $@

# vLLM's wheel asks for gigabytes of CUDA packages that its CPU platform never imports.
$(VLLM_VENV)/.engine: pyproject.toml tests/vllm_engine/requirements.txt
	"$(PYTHON)" scripts/environment.py $(VLLM_VENV) --torch "$(TORCH)"
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile --requirement tests/vllm_engine/requirements.txt
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile --no-deps vllm==0.30.0 xgrammar==0.2.9 compressed-tensors==0.17.0
	@touch $@

$(ARM)/python: scripts/arm.sh
	PYTHON="$(PYTHON)" scripts/arm.sh $(ARM)

$(OLDEST)/.pinned: pyproject.toml
	"$(PYTHON)" -m venv $(OLDEST)
	"$(PYTHON)" scripts/oldest.py > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --requirement $(OLDEST)/requirements.txt
	@touch $@
