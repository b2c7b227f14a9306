# Every target but device-check sets up what it needs, in .venv or in a folder beside it.
PYTHON ?= python3
BIN := .venv/bin
DEV := .venv/.dev
DOCS := .venv/.docs
LIBRARIES := .venv-libraries/.ready
RELEASE := a3eec35
# Compiling every installed module takes minutes. Python compiles and keeps the few that are imported.
INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint api power compare bench device-check docs figures notebooks distilgpt2 distributed trainer
.PHONY: test-libraries test-versions test-install

$(DEV): pyproject.toml requirements/dev.txt requirements/test.txt requirements/oracles.txt
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) -r requirements/dev.txt
	$(BIN)/$(INSTALL) --no-deps -r requirements/oracles.txt
	touch $@

$(DOCS): $(DEV) requirements/docs.txt
	$(BIN)/$(INSTALL) -r requirements/docs.txt
	touch $@

# timm needs torchvision, and that needs its own torch.
$(LIBRARIES): pyproject.toml requirements/libraries.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/$(INSTALL) -r requirements/libraries.txt
	touch $@

# .venv-oldest-torch and .venv-newest. Their JAX needs Python 3.12 or newer.
.venv-%/.versions: pyproject.toml requirements/%.txt requirements/test.txt requirements/oracles.txt
	"$$(bash scripts/newest_python.sh)" -m venv .venv-$*
	.venv-$*/bin/$(INSTALL) -r requirements/$*.txt
	.venv-$*/bin/$(INSTALL) --no-deps -r requirements/oracles.txt
	touch $@

# A JAX that Flax has not caught up with, to lay over .venv-newest for the tests that need no Flax.
.venv-newest/ahead: .venv-newest/.versions requirements/ahead-of-flax.txt
	.venv-newest/bin/$(INSTALL) --no-deps --upgrade --target $@ -r requirements/ahead-of-flax.txt

demo: $(DEV)
	$(BIN)/python examples/digits_demo.py

test: $(DEV)
	$(BIN)/pytest -q -n 2 $(if $(ALL),,--quick)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(DEV)
	$(BIN)/python scripts/check_api.py $(RELEASE)

device-check:
	$(PYTHON) -m device_check $(DEVICE_FLAGS)

power: $(DEV)
	$(BIN)/python -m benchmarks.power

compare: $(DEV)
	$(BIN)/python -m benchmarks.compare_optax
	$(BIN)/python -m benchmarks.drift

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

test-versions: .venv-oldest-torch/.versions .venv-newest/ahead
	.venv-oldest-torch/bin/pytest -q -n 2 $(if $(ALL),,--sample=0/10)
	.venv-newest/bin/pytest -q -n 2 $(if $(ALL),,--sample=1/8)
	PYTHONPATH=.venv-newest/ahead .venv-newest/bin/pytest -q -n 2 $(if $(ALL),,--sample=2/12) \
		parity_tests/ops parity_tests/optim/test_against_torch.py parity_tests/optim/test_schedules.py

test-install:
	PYTHON=$(PYTHON) bash scripts/test_install.sh
