# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-exhaustive test-hosts test-install lint bench

demo: .venv/demo.ready
	$(BIN)/python examples/hamiltonian.py
	$(BIN)/python examples/top_tagger.py

test: .venv/dev.ready
	$(BIN)/pytest -q

test-exhaustive: .venv/dev.ready
	$(BIN)/pytest -q --exhaustive -m exhaustive

test-hosts: .venv-hosts/ready .venv-e3nn04/ready
	.venv-hosts/bin/pytest -q tests/hosts/test_models.py tests/hosts/test_trainers.py -k "not mace"
	.venv-e3nn04/bin/pytest -q tests/hosts tests/o3

test-install: .venv/dev.ready
	.ci/install $(BIN)/python

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.ready
	$(BIN)/python -m benchmarks headline

.venv/demo.ready: pyproject.toml requirements/demo.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e . -r requirements/demo.txt
	touch $@

# CUDA builds of torch bring their own Triton. Beside a CPU build, the tests use its interpreter and compiler.
.venv/dev.ready: .venv/demo.ready requirements/dev.txt
	$(BIN)/pip install -q -r requirements/dev.txt
	$(BIN)/pip show -q triton || $(BIN)/pip install -q 'triton==3.6.*; sys_platform == "linux"'
	touch $@

# Other people's models, which pin their own e3nn.
.venv-hosts/ready: requirements/hosts.txt pyproject.toml
.venv-e3nn04/ready: requirements/e3nn-0.4.txt pyproject.toml
.venv-hosts/ready .venv-e3nn04/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . pytest $(shell grep '^torch' requirements/demo.txt) -r $(filter %.txt,$^)
	touch $@
