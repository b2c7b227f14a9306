# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
DEV := .venv/.dev
DOCS := .venv/.docs
LIBRARIES := .venv-libraries/.ready
# Compiling every installed module takes minutes. Python compiles and keeps the few that are imported.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint power compare bench docs figures notebooks distilgpt2 distributed trainer test-libraries test-newest test-install

$(DEV): pyproject.toml requirements-dev.txt requirements-oracles.txt
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	$(PIP) -r requirements-dev.txt
	$(PIP) --no-deps -r requirements-oracles.txt
	touch $@

$(DOCS): $(DEV) requirements-docs.txt
	$(PIP) -r requirements-docs.txt
	touch $@

# timm needs torchvision, and that needs its own torch.
$(LIBRARIES): pyproject.toml requirements-libraries.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install --quiet --no-compile -r requirements-libraries.txt
	touch $@

demo: $(DEV)
	$(BIN)/python examples/digits_demo.py

test: $(DEV)
	$(BIN)/pytest -q -n 2 $(if $(ALL),,--quick)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

power: $(DEV)
	$(BIN)/python -m benchmarks.power

compare: $(DEV)
	$(BIN)/python -m benchmarks.compare_optax

bench: $(DEV) $(LIBRARIES)
	$(BIN)/python -m benchmarks
	.venv-libraries/bin/python -m benchmarks.checks

distributed: $(DEV)
	$(BIN)/python examples/two_processes.py

distilgpt2: $(DOCS)
	$(BIN)/python examples/port_distilgpt2.py

figures: $(DEV)
	$(BIN)/python -m scripts.op_gallery

docs: $(DOCS)
	$(BIN)/mkdocs build --strict

notebooks: $(DOCS)
	$(BIN)/python scripts/run_notebooks.py $(NOTEBOOK_FLAGS)

test-libraries: $(LIBRARIES)
	.venv-libraries/bin/pytest -q -n 2 parity_tests/libraries

trainer: $(LIBRARIES)
	.venv-libraries/bin/python -m examples.resume_trainer

test-newest:
	bash scripts/test_newest_jax.sh

test-install:
	PYTHON=$(PYTHON) bash scripts/test_install.sh
