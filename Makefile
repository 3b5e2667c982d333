PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
TORCH_VERSIONS ?= 2.11.0 2.13.0 2.14.1
# For timm's recipe, by torch's version. PyPI's torchvision cannot be imported beside a +cpu build, as CI's 2.13 is.
VISION_2.14.1 = torchvision==0.29.1 timm
WORKERS ?= 2
RUN = $(VENV)/bin/python
PYTEST = $(RUN) -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# A quick file or test for each layer, from indices to saved models.
CHECKS = test_layers.py properties/test_index_properties.py ir/test_printer.py graph \
	lower/test_pooling_rules.py::test_pooling_fuses_with_its_neighbours \
	lower/test_reduction_rules.py::test_the_passes_over_a_row_are_one_kernel \
	lower/test_sizes.py::test_strides_and_offsets_change_between_calls \
	ops/test_dropout.py capture/test_mutation.py::test_cache_is_updated_in_place \
	schedule/test_cpu_nests.py schedule/test_cuda_nests.py schedule/test_cuda_tactics.py::test_permutations \
	schedule/test_cpu_tactics.py::test_reductions_along_and_across_rows products/test_microkernels.py \
	emit/test_cpu_math.py::test_conversions runtime/test_cache.py observe/test_profiler_and_log.py \
	tune/test_max_autotune.py::test_the_winner_runs_and_is_found_again_by_another_graph \
	warm/test_warm_start.py::test_a_damaged_entry_is_made_again saved/test_saved_models.py::test_format_1_opens \
	inspect/test_explain.py::test_kernels_fallbacks_and_library_ops_have_their_lines \
	test_command_line.py::test_doctor_passes_here_and_builds_a_kernel

# Or each process that a test starts would compile all of our Python again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint bench test-long test-torch-versions test-clang gpu-check

demo: $(VENV)/installed-explain
	$(RUN) examples/demo.py

check: lint
	$(PYTEST) $(addprefix tests/,$(CHECKS))

test: $(VENV)/installed-dev
	$(PYTEST)

lint: $(VENV)/installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# Every figure in the manual, into build/benchmarks/.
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
	$(RUN) -m pip install --quiet torch==$(TORCH) --editable ".[$*]" $(if $(filter dev,$*),$(VISION_$(TORCH)))
	touch $@
