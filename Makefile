# All targets require only make and Python 3.11 or newer.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
# The benchmarks use Python 3.12 if it is installed, because the baseline, XGBoost's fast TreeSHAP, requires it.
BENCH_PYTHON ?= $(firstword $(shell $(UV) python find --system 3.12 2>/dev/null) \
	$(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) $(PYTHON))
INSTALL := $(UV) pip install --quiet --python .venv --constraint requirements.lock --editable .

# Enable the bytecode cache: without it, each service process recompiles every imported module.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test lint bench openapi stub lock

demo: .venv/runtime .venv/kernels
	$(BIN)/shapward demo --out demo-results

serve: .venv/runtime .venv/kernels
	$(BIN)/shapward serve

test: .venv/dev .venv/kernels
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/ready .venv/kernels
	.venv-bench/bin/python -m benchmarks $(TASKS)

openapi: .venv/runtime
	$(BIN)/shapward openapi > openapi/openapi.json

stub: .venv/dev
	$(BIN)/python scripts/generate_stub.py > shared/shapward/__init__.pyi

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group dev --all-extras pyproject.toml --output-file requirements.lock

.venv/runtime: pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(INSTALL)
	touch $@

# numba does not invalidate a cached kernel when a module that it imports changes, so delete the cache
# whenever a prerequisite changes.
.venv/kernels: $(shell find shared/shapward/trees -name '*.py') | .venv/runtime
	find shared -name '*.nb[ic]' -delete
	touch $@

.venv/dev: .venv/runtime
	$(INSTALL) --group dev
	touch $@

.venv-bench/ready: pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BENCH_PYTHON) .venv-bench
	$(UV) pip install --quiet --python .venv-bench --constraint requirements.lock --editable . --group bench
	touch $@

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
