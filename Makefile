# Each target builds the environment that it needs inside this folder. No root is required.
PYTHON ?= python3
PYTEST_FLAGS ?= -n auto
# What each process of the sweeps may allocate, so that a compiler which loops cannot take the
# machine down. The cap is on data: drivers and Ray reserve far more addresses than they use.
TEST_MEMORY_MB ?= 8192
CAPPED_PYTEST = ulimit -d $$(($(TEST_MEMORY_MB) * 1024)) && \
	.venv-test/bin/pytest --dist worksteal $(PYTEST_FLAGS)
PROFILES = mali-g52 opencl,mali-g610,mali-g610 vulkan,adreno-660,videocore-6,intel-xe,amd-rdna vulkan
# The tests start hundreds of processes, and without bytecode each compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint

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

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[cpu,$*]"
	touch $@
