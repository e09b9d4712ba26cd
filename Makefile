PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Each test process keeps one core busy by itself.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-full lint

demo: $(INSTALLED)
	$(BIN)/python examples/deepseek_decode.py

test: $(INSTALLED)
	$(PYTEST) -m "not full"

test-full: $(INSTALLED)
	$(PYTEST)
	$(PYTEST) -m "not full" --arch sm_103a tests/kernels

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `compat` puts the whole checkout on the path, with ptxcheck, which is not in the wheel.
# Triton comes second because CUDA builds of torch pin an older one, which the tests do not use.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]' --config-settings editable_mode=compat
	$(BIN)/pip install triton==3.9.0
	touch $@
