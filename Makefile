# Every target first installs gatetune into .venv, which needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA driver, CuPy is installed too, for the CUDA version that the driver offers.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda))

.PHONY: install tune test test-slow test-matrix lint

install: .venv/.installed

tune: .venv/.installed
	$(BIN)/gatetune tune $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q -n 2 $(ARGS)

test-slow: .venv/.build
	$(BIN)/pytest -q -m slow -n 2 --dist loadfile $(ARGS)

test-matrix: .venv/.build
	$(BIN)/pytest -q -m matrix $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".$(if $(GPU_EXTRA),[$(GPU_EXTRA)])"
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".[dev]"
	touch $@

.venv/.build: .venv/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".[benchmarks,$(or $(GPU_EXTRA),cuda)]"
	touch $@
