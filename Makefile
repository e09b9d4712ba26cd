PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Each process of ptxcheck keeps one core busy by itself.
ONE_CORE := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
PYTEST := $(ONE_CORE) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
# The newest DSL that pyproject.toml allows. `make test-dsl DSL=4.9.0` tries another.
DSL := 4.9.1
DSL_FOLDER := .venv/dsl-$(DSL)
WITH_DSL := PYTHONPATH=$(CURDIR)/$(DSL_FOLDER)
ENGINES := .venv/engines
SITE := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: benchmark gpu-report calibrate model sweep demo test test-full test-dsl test-engines mutate verify lint

# ARCH counts only on the command line: compilers set it in the environment too.
demo: $(INSTALLED)
	$(BIN)/python examples/deepseek_decode.py $(if $(filter command line,$(origin ARCH)),--arch $(ARCH))

test: $(INSTALLED)
	$(PYTEST) -m "not full"

test-full: $(INSTALLED)
	$(PYTEST) --arch sm_100a
	$(PYTEST) -m "not full" --arch sm_103a tests/kernels
	$(PYTEST) --arch sm_90a tests/kernels
	$(PYTEST) -m "not full" --arch sm_120a tests/kernels
	$(MAKE) test-dsl

test-dsl: $(DSL_FOLDER)/installed
	$(WITH_DSL) $(BIN)/python -c 'import cutlass; assert cutlass.__version__ == "$(DSL)", cutlass.__version__'
	$(WITH_DSL) $(PYTEST) -m "not full" tests/kernels tests/runtime/test_runtime.py tests/runtime/test_debug.py

# A file's tests share their engine, so they stay in one process. `make test-engines ONLY=sglang` picks by name.
test-engines: $(ENGINES)/installed
	$(ONE_CORE) $(ENGINES)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile -k "$(ONLY)" tests/engines

benchmark: $(INSTALLED)
	$(BIN)/python -m cute_kernels bench

# It installs nothing, so that it also runs in a bare checkout on a machine with no network.
gpu-report:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m scripts.gpu_report

model: $(INSTALLED)
	mkdir -p build
	$(ONE_CORE) $(BIN)/python -m scripts.model --json > build/model-b200.json
	$(ONE_CORE) $(BIN)/python -m scripts.model --json --quick --gpu h100 > build/model-h100.json
	$(ONE_CORE) $(BIN)/python -m scripts.model --json --quick --gpu rtx-pro-6000 > build/model-rtx.json
	$(BIN)/python -m scripts.speed.figures build/model-*.json

sweep: $(INSTALLED)
	$(ONE_CORE) $(BIN)/python -m scripts.speed.sweep

calibrate: $(INSTALLED)
	$(ONE_CORE) $(BIN)/python -m scripts.speed.calibrate --docs

mutate: $(INSTALLED)
	$(ONE_CORE) $(BIN)/python -m scripts.checks.mutate --docs

verify: $(INSTALLED)
	$(BIN)/python -m scripts.checks.verify

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `compat` puts the whole checkout on the path, with ptxcheck, which is not in the wheel.
# The witnesses come second: CUDA builds of torch pin an older Triton, and the peers' kernels need few of their extras.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]' --config-settings editable_mode=compat
	$(BIN)/pip install --no-deps triton==3.9.0 flashinfer-python==0.7.8 \
		tokenspeed-mla==2.0.16 tokenspeed-triton==3.9.10.post20261216 \
		flash-attn-4==4.0.0b43 quack-kernels==0.6.5 einops==0.8.2
	touch $@

# In a folder of its own, which hides the environment's DSL from whatever has it on its path.
$(DSL_FOLDER)/installed: | $(INSTALLED)
	$(BIN)/pip install --no-deps --upgrade --target $(DSL_FOLDER) nvidia-cutlass-dsl==$(DSL) \
		$(foreach part,base core cu12 cu13,nvidia-cutlass-dsl-libs-$(part)==$(DSL))
	touch $@

# An environment on top of .venv: it sees the project, its entry points and its torch, and .venv does not see the engines.
$(ENGINES)/installed: tests/engines/requirements.txt | $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(ENGINES)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE)')')" > "$$($(ENGINES)/bin/python -c '$(SITE)')/project.pth"
	$(ENGINES)/bin/python -m pip install --no-deps --no-compile -r $<
	touch $@
