PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
ENV := $(VENV)/.package
DEV := $(VENV)/.dev
export PATH := $(BIN):$(PATH)
# Each notebook and test process would compile every library again.
unexport PYTHONDONTWRITEBYTECODE
# Mesa prints a complaint at every start where this is not set.
export XDG_RUNTIME_DIR ?= $(abspath $(VENV))

.PHONY: help demo test lint notebooks pytest test-slow test-windows test-lowest bench export tools
help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 12

demo: $(ENV) ## Do the whole job on real data, with the results in demo/
	$(BIN)/float-lab demo

test: lint notebooks pytest ## Lint, check types and the export, run every notebook and tests/

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	.ci/check-export

notebooks: tools
	$(BIN)/nbdev-test

pytest: tools
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-slow: tools ## Run the exhaustive tests and those that download models; very long without a real GPU
	.ci/conda-tool hdf5 hdf5=2
	.ci/conda-tool llama "llama.cpp=*=cpu*" nodejs
	PATH="$(BIN):$(CURDIR)/.tools/hdf5/bin:$(CURDIR)/.tools/llama/bin:$$PATH" pytest -q -m slow -n auto --maxprocesses 8
	PATH="$(BIN):$(CURDIR)/.tools/llama/bin:$$PATH" nbdev-test --flags slow --cell-timeout 3600

# The mutation tests set POSIX limits, the property tests need h5diff, and calibration needs torch.
WINDOWS_TESTS := $(filter-out %mutation.py %mutations.py %properties.py %methods.py,\
  $(wildcard $(addprefix tests/test_,cli.py codec.py convert*.py diff.py files*.py hdf5*.py quantize.py)))

test-windows: $(ENV) ## Run the CPU and file tests in Windows Python, under Wine
	.ci/wine-python -m pytest -q -p no:cacheprovider -m "not slow and not posix" $(WINDOWS_TESTS)

test-lowest: tools ## Run tests/ with the lowest version of each dependency that pyproject.toml allows
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target .tools/lowest \
	  $$(sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
	PYTHONPATH="$(CURDIR)/.tools/lowest" NUMBA_CACHE_DIR="$(CURDIR)/.tools/lowest/numba-cache" \
	  $(BIN)/pytest -q -n auto --maxprocesses 8

bench: tools ## Time everything beside its peers; SAVE=folder records the results
	for script in tests/bench/bench_*.py; do $(BIN)/python $$script $(if $(SAVE),--save $(SAVE)) || exit; done

export: $(DEV) ## Write float_lab/ from the notebooks, and clean them for a commit
	$(BIN)/nbdev-export
	$(BIN)/nbdev-clean
	find nbs -name '*.ipynb' -not -path '*/.*' | xargs $(BIN)/python nbs/_site/shrink_plots.py

tools: $(DEV)
	.ci/system-tools

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(ENV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	touch $@

$(DEV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -e ".[dev]"
	touch $@ $(ENV)

include nbs/site.mk
