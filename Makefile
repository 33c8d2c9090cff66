# Each target builds the environment that it needs inside this folder. No root is required.
PYTHON ?= python3
PYTEST_FLAGS ?= -n auto
# What each process of the sweeps may allocate, so that a compiler which loops cannot take the
# machine down. The cap is on data: drivers and Ray reserve far more addresses than they use.
TEST_MEMORY_MB ?= 8192
CAPPED_PYTEST = ulimit -d $$(($(TEST_MEMORY_MB) * 1024)) && \
	.venv-test/bin/pytest --dist worksteal $(PYTEST_FLAGS)
PROFILES = mali-g52 opencl,mali-g610,mali-g610 vulkan,adreno-660,videocore-6,intel-xe,amd-rdna vulkan
LOWEST_SAMPLE = tests/cli tests/core/test_templates.py tests/backends/test_drivers.py \
	tests/api/test_model.py tests/operators/test_movement.py tests/onnx_import/test_wire.py \
	tests/onnx_import/test_bad_files.py tests/onnx_import/test_published_models.py \
	tests/tflite_import/test_options.py
RUSTICL_SAMPLE = tests/backends/test_drivers.py tests/operators tests/kernels/test_limits.py \
	tests/kernels/test_candidates.py tests/runtime/test_status.py
# The tests start hundreds of processes, and without bytecode each compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-clients test-lowest test-rusticl lint lint-systems

demo: .venv-demo/ready
ifdef MODEL
	.venv-demo/bin/python examples/demo.py --model "$(MODEL)" $(if $(PHOTO),--photo "$(PHOTO)") $(OPTIONS)
else
	.venv-demo/bin/python examples/demo.py $(if $(PHOTO),--photo "$(PHOTO)")
endif

test: lint
	.venv-test/bin/pytest -m "not slow" $(PYTEST_FLAGS)

# PoCL never trims its cache, so the sweeps get one of their own, which each run starts anew.
test-all: export POCL_CACHE_DIR = $(CURDIR)/.venv-test/pocl
test-all: lint
	rm -rf .venv-test/pocl
	$(CAPPED_PYTEST)
	export TILEWORK_TEST_DEVICES="$(PROFILES)" && $(CAPPED_PYTEST) tests/operators -m "not slow"
	$(MAKE) test-clients test-lowest test-rusticl lint-systems

# The tests would only skip a client that cannot be imported.
test-clients: .venv-clients/ready
	.venv-clients/bin/python -c "import piper, rapidocr_onnxruntime, silero_vad"
	.venv-clients/bin/pytest tests/api/test_clients.py

# The tests would only skip a driver that the lowest pyopencl does not find.
test-lowest: .venv-lowest/ready
	OCL_ICD_VENDORS=.venv-lowest .venv-lowest/bin/tilework devices | grep "^opencl:0" \
		|| [ "$$(uname -m)" != x86_64 ]
	.venv-lowest/bin/pytest -m "not slow" $(PYTEST_FLAGS) $(LOWEST_SAMPLE)

# In one process: those that it started would not get Rusticl's C library.
test-rusticl: .venv-test/ready
	TILEWORK_TEST_DEVICES=rusticl tests/support/with_rusticl.sh .venv-test/bin/python -m pytest \
		-m "not slow" -k rusticl $(RUSTICL_SAMPLE)

lint-systems: .venv-test/ready
	.venv-test/bin/mypy --platform win32 --cache-dir .mypy_cache/win32
	.venv-test/bin/mypy --platform darwin --cache-dir .mypy_cache/darwin

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

.venv-lowest/ready: pyproject.toml tests/support/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/support/lowest.py >.venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt \
		--editable ".[cpu,oracles]"
	touch $@

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[cpu,$*]"
	touch $@
