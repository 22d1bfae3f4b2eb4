# Every target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.16.0
# Upstream's extras allow up to 0.16.9. Nothing of it is compiled.
DEEPSPEED ?= 0.20.4
# Where the tests' ranks train: cpu, cuda, or sim for the simulated accelerator.
DEVICE ?= cpu
# The checkout of this fork that `make libraries` installs.
FORK ?= .
# The interpreter of `make libraries`. Three of its four libraries do not install on Python 3.15.
LIBRARIES_PYTHON ?= python3.14
BIN := $(VENV)/bin
LIBRARIES := $(VENV)/libraries
# A changed source file, or a deleted one, which changes its directory, makes the install stale.
SOURCES := $(shell find src patches tools packages -name __pycache__ -prune -o -print) pyproject.toml requirements/upstream.txt

.PHONY: demo test series fuzz fuzz-faults libraries lint docs develop wheels edit save upgrade submit benchmark training divergence

demo: $(VENV)/.installed
	$(BIN)/python examples/digits.py

PYTEST_cuda := -p tests_fork.process_isolation
PYTEST_sim := -p tests_fork.simulated.pytest_plugin

# `make test SLOW=1` adds the tests that are marked as slow.
SELECTION := $(if $(SLOW),,-m 'not slow')

test: $(VENV)/.installed
	@PL_TEST_ACCELERATOR=$(DEVICE) PYTORCH_NVML_BASED_CUDA_CHECK=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal $(SELECTION) $(PYTEST_$(DEVICE)) $(ARGS)

series: $(VENV)/.installed
	$(BIN)/python -m tools series $(ARGS)

fuzz: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python -m tests_fork.fuzzer $(ARGS)

fuzz-faults: $(VENV)/.installed
	TORCH_CPP_LOG_LEVEL=ERROR PYTHONPATH=tests $(BIN)/python -m tests_fork.fault_fuzzer $(ARGS)

libraries: $(LIBRARIES)/.requirements
	$(LIBRARIES)/bin/pip install --quiet --no-deps --force-reinstall "$(FORK)/." "$(FORK)/packages/pytorch-lightning"
	$(LIBRARIES)/bin/python -m pytest -q tests/libraries.py $(ARGS)

lint: $(VENV)/.requirements
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m tools check
	$(BIN)/python -m tools mypy

docs: $(VENV)/.installed $(VENV)/.docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs

develop: $(VENV)/.requirements
	$(BIN)/pip install --editable . --editable packages/pytorch-lightning
	touch $(VENV)/.editable $(VENV)/.installed

wheels: $(VENV)/.requirements
	$(BIN)/pip install build
	$(BIN)/python -m build --outdir dist .
	$(BIN)/python -m build --outdir dist packages/pytorch-lightning

edit save: $(VENV)/.requirements
	$(BIN)/python -m tools $@ $(ARGS)

upgrade: $(VENV)/.requirements
	$(BIN)/python -m tools upgrade $(VERSION)

submit: $(VENV)/.requirements
	$(BIN)/python -m tools submit $(if $(CHECKOUT),"$(CHECKOUT)") $(ARGS)

benchmark: $(VENV)/.installed $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.overhead $(ARGS)

training: $(VENV)/.installed $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.training $(ARGS)

divergence: $(VENV)/.installed $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.divergence $(ARGS)

$(VENV)/.requirements: requirements/test.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile $(TORCH) 'deepspeed==$(DEEPSPEED); platform_system == "Linux"' -r requirements/test.txt
	@# pip would compile on one core, and the libraries' own tests too. Some files are for a newer Python.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib || true
	touch $@

$(VENV)/.benchmarks: requirements/benchmarks.txt $(VENV)/.requirements
	$(BIN)/pip install -r requirements/benchmarks.txt
	touch $@

$(VENV)/.docs: requirements/docs.txt $(VENV)/.requirements
	$(BIN)/pip install --no-compile -r requirements/docs.txt
	touch $@

# `PYENV_VERSION` makes pyenv's shim find the interpreter although `.python-version` selects another.
$(LIBRARIES)/.requirements: requirements/libraries.txt
	@PYENV_VERSION=3.14 $(LIBRARIES_PYTHON) -c 'import sys; sys.exit(sys.version_info >= (3, 15))' || { \
		echo "make libraries needs Python 3.14, but '$(LIBRARIES_PYTHON)' is missing or newer." \
			"Install Python 3.14, or set LIBRARIES_PYTHON to its path." >&2; exit 1; }
	PYENV_VERSION=3.14 $(LIBRARIES_PYTHON) -m venv --clear $(LIBRARIES)
	$(LIBRARIES)/bin/pip install --no-compile $(TORCH) -r requirements/libraries.txt
	touch $@

$(VENV)/.installed: $(VENV)/.requirements $(SOURCES)
	test -e $(VENV)/.editable || $(BIN)/pip install . ./packages/pytorch-lightning
	touch $@
