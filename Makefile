PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
TORCH_VERSIONS ?= 2.11.0 2.13.0 2.14.1
WORKERS ?= 2
RUN = $(VENV)/bin/python
PYTEST = $(RUN) -m pytest -n $(WORKERS) $(ARGS)

.PHONY: demo test lint bench test-long test-torch-versions test-clang gpu-check

demo: $(VENV)/installed-explain
	$(RUN) examples/demo.py

test: $(VENV)/installed-dev
	$(PYTEST)

lint: $(VENV)/installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# Every figure in the README, into build/benchmarks/.
bench: $(VENV)/installed-benchmark
	$(RUN) -m pip install --quiet --no-deps openvino nncf # Which would otherwise bring a telemetry package.
	$(RUN) -m benchmarks all $(ARGS)

test-long: $(VENV)/installed-dev
	$(PYTEST) --long

test-torch-versions:
	set -e; for version in $(TORCH_VERSIONS); do $(MAKE) test VENV=.venv-torch$$version TORCH=$$version; done

test-clang: $(VENV)/installed-dev
	clang++ --version
	CXX=clang++ $(PYTEST)

# Uses the machine's own torch and pytest, and no network.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

# The stem is the extra to install. An existing environment is kept.
$(VENV)/installed-%: setup.py
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
