# Each target builds the environment that it needs inside this folder. No root is required.
PYTHON ?= python3
PYTEST_FLAGS ?= -n auto

.PHONY: demo test test-all lint

demo: .venv-demo/ready
ifdef MODEL
	.venv-demo/bin/python examples/demo.py --model "$(MODEL)" $(if $(PHOTO),--photo "$(PHOTO)")
else
	.venv-demo/bin/python examples/demo.py $(if $(PHOTO),--photo "$(PHOTO)")
endif

test: lint
	.venv-test/bin/pytest -m "not slow" $(PYTEST_FLAGS)

test-all: lint
	.venv-test/bin/pytest $(PYTEST_FLAGS)
	TILEWORK_TEST_DEVICES="gles minimum,raspberry pi 4,mali,adreno" \
		.venv-test/bin/pytest tests/operators -m "not slow" $(PYTEST_FLAGS)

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
