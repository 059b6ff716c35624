# Every target first installs gatetune into .venv, which needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -e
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
	$(BIN)/pytest -q -m slow -n 2 --dist worksteal $(ARGS)

test-matrix: .venv/.build
	$(BIN)/pytest -q -m matrix $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

$(BIN)/pip:
	"$(PYTHON)" -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".$(if $(GPU_EXTRA),[$(GPU_EXTRA)])"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[dev$(GPU_EXTRA:%=,%)]"
	touch .venv/.installed $@

.venv/.build: .venv/.dev
	$(INSTALL) ".[benchmarks,$(or $(GPU_EXTRA),cuda)]"
	touch $@
