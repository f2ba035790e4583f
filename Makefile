# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
# The oldest Python that the package claims. The variable lets pyenv find it, and does nothing otherwise.
OLDEST_PYTHON ?= PYENV_VERSION=3.10 python3.10
BIN := .venv/bin

# Tests run in this many processes, whose idle threads must not spin.
JOBS ?= 2
PYTEST := -m pytest -q -n $(JOBS) --dist worksteal
test: export OMP_WAIT_POLICY := PASSIVE
test-%: export OMP_WAIT_POLICY := PASSIVE
# Where a target runs a sample, another seed draws another one. .ci/run takes its seed from the commit.
SEED ?= 0
# `make test-exhaustive SAMPLE=8` runs one test in eight.
SAMPLE ?= 1
# A test that lacks a package fails, unless the package is one that its environment is known to lack.
IN_HOSTS := sevenn,nequip,allegro,dptb,fairchem,nequix
HOSTS_PYTEST := .venv-hosts/bin/python $(PYTEST) --may-lack mace
MACE_PYTEST := .venv-e3nn04/bin/python $(PYTEST) --may-lack $(IN_HOSTS),lgatr,onnxscript,triton
MODEL_TESTS := tests/dynamics/test_models.py tests/dynamics/test_old_releases.py
# What other versions of the dependencies run. The triton back end is written for one Triton, and is left out.
SHORT_SUITE := tests/backends tests/hosts/test_e3nn.py tests/migrations tests/pipeline tests/runtime tests/suite \
	tests/tracing --backends torch,cpu --ignore-glob '*triton*' --ignore-glob '*emulator*' --sample 12 --seed $(SEED)

.PHONY: demo test test-exhaustive test-hosts test-install test-versions test-arm lint docs bench environments
.PHONY: demo-dynamics test-lammps bench-dynamics bench-lammps

demo: .venv/demo.ready
	$(BIN)/python examples/hamiltonian.py
	$(BIN)/python examples/top_tagger.py

test: export PATH := $(abspath $(BIN)):$(PATH)
test: .venv/dev.ready
	$(BIN)/python $(PYTEST) --may-lack mace,$(IN_HOSTS),lammps,triton

test-exhaustive: .venv/dev.ready
	$(BIN)/python $(PYTEST) --exhaustive -m exhaustive --sample $(SAMPLE) --seed $(SEED)

test-hosts: .venv-hosts/ready .venv-e3nn04/ready | .venv-hosts/extras.ready
	$(HOSTS_PYTEST) tests/hosts/test_models.py tests/hosts/test_trainers.py tests/hosts/test_deeptb.py \
		tests/hosts/test_fairchem.py $(MODEL_TESTS) -k "not mace"
	$(MACE_PYTEST) tests/hosts tests/o3 $(MODEL_TESTS)
	$(HOSTS_PYTEST) tests/test_docs.py tests/examples/test_train_potential.py -k "dynamics or README or potential_example"
	$(HOSTS_PYTEST) -n 0 tests/dynamics/test_calculator.py
	$(MACE_PYTEST) -n 0 tests/dynamics/test_calculator.py

test-install: .venv/dev.ready
	.ci/install $(BIN)/python

test-versions: .venv-oldest/ready .venv-newest/ready
	.venv-oldest/bin/python $(PYTEST) tests/pipeline/test_cli.py tests/dynamics/test_neighbours.py tests/dynamics/test_splines.py
	.venv-oldest/bin/python $(PYTEST) $(SHORT_SUITE)
	.venv-newest/bin/python $(PYTEST) $(SHORT_SUITE)

# Emulation is slow, so this is not part of .ci/run.
test-arm: .venv-arm/python
	$< $(PYTEST) tests/backends/test_cpu.py tests/suite/test_oracle.py --backends cpu --sample 8 --seed $(SEED)

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	! grep -rnE '^\s*from equifuse.* import .*\b_[A-Za-z]' src  # No module imports another's private names.

# To read the site, with its search: python -m http.server --bind 127.0.0.1 --directory build/site
docs: .venv/dev.ready
	rm -rf build/manual && mkdir -p build/manual
	tar -c README.md CHANGELOG.md docs examples references src/equifuse/dynamics/compiling/*.h | tar -x -C build/manual
	$(BIN)/zensical build --clean --strict

bench: .venv/dev.ready
	$(BIN)/python -m benchmarks headline

demo-dynamics: .venv-hosts/ready
	.venv-hosts/bin/python examples/melt.py
	.venv-hosts/bin/python examples/train_potential.py

# The runs share a cache, so that LAMMPS's headers are downloaded once.
test-lammps: export EQUIFUSE_CACHE ?= $(abspath .venv-lammps/cache)
test-lammps: .venv-lammps/ready .venv-e3nn04/ready .venv-hosts/ready | .venv-hosts/extras.ready
	$(HOSTS_PYTEST) --lmp=.venv-lammps/bin/lmp tests/lammps -k "not mace"
	$(MACE_PYTEST) --lmp=.venv-lammps/bin/lmp tests/lammps/test_agreement.py -k mace

bench-dynamics: .venv-symmetrix/ready .venv-hosts/extras.ready
	for name in symmetrix hessian resources potential screening; do .venv-symmetrix/bin/python -m benchmarks.dynamics $$name || exit; done
	.venv-symmetrix/bin/python -m benchmarks.dynamics omol
	for name in sevennet drift uma uma_training nequix; do .venv-hosts/bin/python -m benchmarks.dynamics $$name || exit; done
	for n in 16 64; do .venv-symmetrix/bin/python -m benchmarks.dynamics node --threads $$n || exit; done
	.venv-symmetrix/bin/python -m benchmarks.dynamics small --threads 1

bench-lammps: .venv-lammps/ready .venv-hosts/ready
	for name in lammps capacity; do .venv-hosts/bin/python -m benchmarks.dynamics $$name --threads 1 || exit; done

environments: .venv/dev.ready .venv-hosts/ready .venv-e3nn04/ready .venv-oldest/ready .venv-newest/ready
environments: .venv-lammps/ready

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
.venv-symmetrix/ready: requirements/symmetrix.txt pyproject.toml
.venv-hosts/ready .venv-e3nn04/ready .venv-symmetrix/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . pytest pytest-xdist $(shell grep '^torch' requirements/demo.txt) -r $(filter %.txt,$^)
	touch $@

.venv-hosts/extras.ready: .venv-hosts/ready requirements/deeptb.txt requirements/models.txt
	$(@D)/bin/pip install -q --no-deps -r requirements/deeptb.txt -r requirements/models.txt
	touch $@

# Older releases of the hosts, each in a folder that a test puts first on the path.
OLD_NEQUIP := .venv-hosts/old/nequip-0.14.0 .venv-hosts/old/nequip-0.15.0
OLD_MACE := .venv-e3nn04/old/mace-0.3.3 .venv-e3nn04/old/mace-0.3.7
test-hosts: | $(OLD_NEQUIP) $(OLD_MACE)
.venv-hosts/old/nequip-%: | .venv-hosts/ready
	.venv-hosts/bin/pip install -q --no-deps --target $@ nequip==$* nequip-allegro==0.7.1
.venv-e3nn04/old/mace-%: | .venv-e3nn04/ready
	.venv-e3nn04/bin/pip install -q --no-deps --target $@ mace-torch==$*

# conda-forge's LAMMPS and its MPI, without PyTorch. This needs micromamba.
.venv-lammps/ready:
	@command -v micromamba > /dev/null || { echo "Install micromamba, which installs LAMMPS." >&2; exit 1; }
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge 'lammps=2025.07.22=cpu*openmpi*'
	touch $@

# Every dependency, optional ones included, at the minimum that pyproject.toml states. Its torch takes several GB.
# vesin, and so each extra, asks for Python 3.11. It is tested here all the same.
MINIMA = $(shell sed -n '/^dependencies/,/^.project.scripts/p' pyproject.toml | grep -o '[a-z0-9.-]*>=[0-9.]*' | tr '>' =)
.venv-oldest/ready: requirements/versions.txt pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile -e . -r $< $(filter-out vesin%,$(MINIMA))
	$(@D)/bin/pip install -q --no-compile --no-deps --ignore-requires-python $(filter vesin%,$(MINIMA))
	touch $@

.venv-newest/ready: requirements/versions.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile --upgrade --upgrade-strategy eager -e '.[matrices]' -r $<
	touch $@

.venv-arm/python: .ci/arm requirements/versions.txt pyproject.toml
	PYTHON=$(PYTHON) .ci/arm $(@D)
