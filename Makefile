PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CONFIG := --runtime-config-file models/runtime-config.toml
# Tests start hundreds of processes, which must not each compile the package again.
unexport PYTHONDONTWRITEBYTECODE
PACKAGING := pyproject.toml constraints.txt setup.py
# Installing compiles the kernels and generates the SDK's bindings.
BUILT_FROM := $(PACKAGING) $(shell find host/wasmllm/kernels wit -name '*.[ch]' -o -name '*.wit')

.PHONY: demo test test-large test-gguf lint soak fuzz bench install

## Pull two small models, build an example guest and stream its answer.
demo: install models/llama2-chat models/all-minilm-l6-v2
	$(BIN)/wasmllm build examples/streaming/app.py
	$(BIN)/wasmllm run examples/streaming/app.wasm --ai-model llama2-chat $(CONFIG)

## Lint, types, import rules and tests. Narrow it with ARGS="tests/engine -k stop".
test: lint
	.ci/system-packages
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

## The quality gates on real models that are too large for `make test`. Needs 20 GB of memory.
test-large: $(VENV)/.test
	WASMLLM_LARGE_MODELS=1 $(BIN)/pytest --capture=no tests/large $(ARGS)

## Compare our reading of GGUF files with llama.cpp's, which this compiles.
test-gguf: $(VENV)/.bench
	$(BIN)/pytest tests/store/gguf/test_llama_cpp.py $(ARGS)

## A tenant timed beside another's worst inputs, then 100,000 mixed requests while workers are killed.
## It wants a quiet machine. Narrow it with ARGS="-k sql:".
soak: $(VENV)/.test
	WASMLLM_LONG_SOAK=1 $(BIN)/pytest --capture=no --tb=short tests/soak $(ARGS)

## Coverage-guided fuzzing of what reads a guest's bytes. ARGS=--help lists the targets.
fuzz: $(VENV)/.fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

## Time wasmllm beside its peers. Narrow it with ARGS; ARGS=--help lists the sections.
bench: $(VENV)/.bench $(VENV)/.openvino
	$(BIN)/python -m benchmarks $(ARGS)

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) --editable ".[ray]" --group test
	touch $(VENV)/.installed $@

$(VENV)/.fuzz: $(PACKAGING) | $(VENV)/.test
	$(INSTALL) --group fuzz
	touch $@

$(VENV)/.bench: $(PACKAGING) | $(VENV)/.test
	$(INSTALL) --group bench
	touch $@

# The telemetry would report usage, and this torchvision does not load beside a CPU build of torch.
$(VENV)/.openvino: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --without-pip $(VENV)/openvino
	$(BIN)/python -m pip --python $(VENV)/openvino install --quiet --group openvino
	$(BIN)/python -m pip --python $(VENV)/openvino uninstall --quiet --yes openvino-telemetry torchvision
	touch $@

models/llama2-chat: | install
	$(BIN)/wasmllm models pull HuggingFaceTB/SmolLM2-360M-Instruct --name $(@F) $(CONFIG)

models/all-minilm-l6-v2: | install
	$(BIN)/wasmllm models pull sentence-transformers/all-MiniLM-L6-v2 --name $(@F) $(CONFIG)
