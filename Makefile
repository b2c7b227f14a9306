# Every target sets up what it needs, in .venv or in a folder beside it. All run on the CPU, but for
# device-check and bench: those take the machine's NVIDIA GPU, or the environment that PYTHON= names.
# Without ALL=1, the slow targets run a sample. `make test-all` runs everything.
CHOSEN_PYTHON := $(PYTHON)
PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
DEV := .venv/.ready
LIBRARIES := .venv-libraries/.ready
CUDA := .venv-cuda/.ready
OLDEST := .venv-oldest-torch/.ready
NEWEST := .venv-newest/.ready
AHEAD := .venv-newest/ahead
GPU_COMPILER := .venv-libraries/gpu-compiler
FLAX_MODELS := .venv/flax-models
RELEASES := a3eec35 b3d31c9 3da08d1 0debb18
PYTEST := pytest -q -n 2 $(if $(ALL),,--quick)
# uv reads none of pip's settings, so a folder of wheels that pip knows is passed on.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
# uv compiles no module when it installs. Python compiles the few that are imported, and has to keep them.
unexport PYTHONDONTWRITEBYTECODE

ifneq ($(CHOSEN_PYTHON),)
DEVICE_ENVIRONMENT :=
DEVICE_PYTHON := $(CHOSEN_PYTHON)
else ifneq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),)
DEVICE_ENVIRONMENT := $(CUDA)
DEVICE_PYTHON := .venv-cuda/bin/python
else
DEVICE_ENVIRONMENT := $(DEV)
DEVICE_PYTHON := $(BIN)/python
endif

CPU_TARGETS := demo test lint api power compare docs figures notebooks distilgpt2 distributed trainer \
	gpu-compile language-models mixed-precision test-all test-libraries test-operators test-releases \
	test-versions test-install
# On Linux, torch's own package has CUDA, and the Trainer and Lightning would take any GPU that it sees.
$(CPU_TARGETS): export CUDA_VISIBLE_DEVICES :=
$(CPU_TARGETS): export JAX_PLATFORMS := cpu
ON_CPU := CUDA_VISIBLE_DEVICES= JAX_PLATFORMS=cpu

.PHONY: $(CPU_TARGETS) bench device-check environments test-cuda-requirements

# The environments share uv's cache, so a package that several have is downloaded and unpacked once.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv==0.13.15

# $(call environment, the Python, the requirements) makes the one that the target is in.
define environment
	$(UV) venv --quiet --allow-existing --python $(1) $(@D)
	$(UV) pip install --quiet --python $(@D) -r $(2)
	$(UV) pip install --quiet --python $(@D) --no-deps -r requirements/oracles.txt
	touch $@
endef
SHARED := pyproject.toml requirements/test.txt requirements/oracles.txt

$(DEV): $(SHARED) requirements/dev.txt requirements/docs.txt | $(UV)
	$(call environment,$(PYTHON),requirements/dev.txt)

# timm needs torchvision, and that needs its own torch.
$(LIBRARIES): $(SHARED) requirements/libraries.txt | $(UV)
	$(call environment,$(PYTHON),requirements/libraries.txt)

$(CUDA): $(SHARED) requirements/cuda.txt | $(UV)
	$(call environment,$(PYTHON),requirements/cuda.txt)

# The JAX of these two needs Python 3.12 or newer.
$(OLDEST) $(NEWEST): .venv-%/.ready: $(SHARED) requirements/%.txt | $(UV)
	$(call environment,"$$(bash scripts/newest_python.sh)",requirements/$*.txt)

# A JAX that Flax has not caught up with, to lay over .venv-newest for the tests that need no Flax.
$(AHEAD): $(NEWEST) requirements/ahead-of-flax.txt
	$(UV) pip install --quiet --python .venv-newest --no-deps --target $@ -r requirements/ahead-of-flax.txt
	touch $@

# XLA's GPU compiler, to lay over .venv-libraries, whose torch has brought NVIDIA's other libraries.
$(GPU_COMPILER): $(LIBRARIES) requirements/gpu-compiler.txt
	$(UV) pip install --quiet --python .venv-libraries --no-deps --target $@ -r requirements/gpu-compiler.txt
	touch $@

$(FLAX_MODELS): $(DEV) requirements/flax-models.txt
	$(UV) pip install --quiet --python .venv --no-deps --target $@ -r requirements/flax-models.txt
	touch $@

environments: $(FLAX_MODELS) $(DEV) $(LIBRARIES) $(OLDEST) $(AHEAD) $(GPU_COMPILER)

demo: $(DEV)
	$(BIN)/python examples/digits_demo.py

test: $(DEV)
	$(BIN)/$(PYTEST)

test-all:
	$(MAKE) ALL=1 lint api docs test test-libraries test-operators test-releases test-versions test-install \
		test-cuda-requirements power notebooks demo distributed trainer mixed-precision language-models gpu-compile

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(DEV)
	$(BIN)/python scripts/check_api.py $(RELEASES)

device-check: $(DEVICE_ENVIRONMENT)
	$(DEVICE_PYTHON) -m device_check $(DEVICE_FLAGS)

power: $(DEV) $(LIBRARIES) $(FLAX_MODELS)
	$(BIN)/python -m benchmarks.power $(if $(ALL),,--seeds 1 --sample)
	$(BIN)/python -m benchmarks.power_of_loops $(if $(ALL),,--sample)
	$(if $(ALL),$(BIN)/python -m benchmarks.random_loops)
	$(if $(ALL),$(BIN)/python -m benchmarks.generated_loops --seeds 30)
	$(if $(ALL),$(BIN)/python -m benchmarks.lines_in_loops)
	PYTHONPATH=$(FLAX_MODELS) $(BIN)/python -m benchmarks.flax_models $(if $(ALL),,--sample)
	$(if $(ALL),PYTHONPATH=$(FLAX_MODELS) $(BIN)/python -m benchmarks.mutations)
	.venv-libraries/bin/python -m benchmarks.lines $(if $(ALL),,--sample)

compare: $(DEV)
	$(BIN)/python -m benchmarks.compare_optax

# All but the first measure what the checks take of the host's time and memory.
bench: $(DEVICE_ENVIRONMENT) $(DEV) $(LIBRARIES) $(FLAX_MODELS)
	$(DEVICE_PYTHON) -m benchmarks
	$(ON_CPU) .venv-libraries/bin/python -m benchmarks.checks
	$(ON_CPU) $(BIN)/python -m benchmarks.many_checks
	$(ON_CPU) .venv-libraries/bin/python -m benchmarks.verdicts resnet
	$(ON_CPU) .venv-libraries/bin/python -m benchmarks.verdicts wrong-resnet
	$(ON_CPU) PYTHONPATH=$(FLAX_MODELS) $(BIN)/python -m benchmarks.verdicts whisper
	$(ON_CPU) .venv-libraries/bin/python -m benchmarks.language_models

gpu-compile: $(GPU_COMPILER)
	PYTHONPATH=$(GPU_COMPILER) \
		XLA_FLAGS="--xla_gpu_cuda_data_dir=$(GPU_COMPILER)/nvidia/cu13 --xla_gpu_autotune_level=0" \
		.venv-libraries/bin/python -m benchmarks.gpu_compile $(if $(ALL),,--sample)

mixed-precision: $(DEV)
	$(BIN)/python examples/mixed_precision.py

language-models: $(LIBRARIES)
	.venv-libraries/bin/python -m examples.resume_language_model smollm2
	.venv-libraries/bin/python -m examples.resume_language_model t5

distributed: $(DEV)
	$(BIN)/python examples/two_processes.py

distilgpt2: $(DEV)
	$(BIN)/python examples/port_distilgpt2.py

figures: $(DEV)
	$(BIN)/python -m scripts.op_gallery
	$(BIN)/python -m scripts.traps
	$(BIN)/python -m scripts.manual

docs: $(DEV)
	$(BIN)/mkdocs build --strict
	$(BIN)/pytest -q parity_tests/project/test_docs.py

# WRITE=1 runs them all, and stores their outputs.
notebooks: $(DEV)
	$(BIN)/python scripts/run_notebooks.py $(if $(WRITE),,--check) $(if $(ALL)$(WRITE),,notebooks/[16]_*.ipynb)

test-libraries: $(LIBRARIES)
	.venv-libraries/bin/$(PYTEST) parity_tests/libraries

test-operators: $(DEV)
	$(BIN)/pytest -q $(if $(ALL),-n 2,--quick) parity_tests/operators

test-releases: $(DEV)
	$(BIN)/pytest -q -n 2 parity_tests/releases

trainer: $(LIBRARIES)
	.venv-libraries/bin/python -m examples.resume_trainer

# The tests that depend on a version. ALL=1 adds a quarter of those that `make test` runs.
OTHER_VERSION := pytest -q -n 2 --quick --versions $(if $(ALL),--also-every=4)
test-versions: $(OLDEST) $(AHEAD)
	.venv-oldest-torch/bin/$(OTHER_VERSION)
	.venv-newest/bin/$(OTHER_VERSION)
	PYTHONPATH=$(AHEAD) .venv-newest/bin/$(OTHER_VERSION) \
		parity_tests/ops parity_tests/optim/test_against_torch.py parity_tests/optim/test_schedules.py

test-install: | $(UV)
	PYTHON=$(PYTHON) UV=$(abspath $(UV)) bash scripts/test_install.sh

# It installs nothing, so it needs no GPU.
test-cuda-requirements: | $(UV)
	PYTHON=$(PYTHON) UV=$(abspath $(UV)) bash scripts/test_cuda_requirements.sh
