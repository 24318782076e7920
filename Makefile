PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-3.15 test-torch lint bench

# Fold, verify and time a small trained model. Installs ONNX Runtime and no other framework.
demo: $(VENV)/installed-onnx
	@mkdir -p build
	$(BIN)/bnfold fold examples/demo.onnx -o build/demo-folded.onnx --sample examples/demo.npy --bench --html build/demo.html --force

test: lint
	$(BIN)/pytest -n 2

# The PyTorch adapter reads bytecode, which changes with each Python. The other frameworks have no build for 3.15.
test-3.15:
	$(MAKE) test-torch PYTHON=python3.15 VENV=$(VENV)-3.15

test-torch: $(VENV)/installed-dev-torch
	$(BIN)/pytest -n 2 tests/adapters/torch tests/layers/test_torch.py tests/recalibration/test_torch.py tests/plan

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
