PYTHON ?= python3
BIN := .venv/bin
EXTRAS := benchmarks,dev,huggingface,images,mlflow,optuna,qlora,tensorboard,wandb
# Twice CI's cores, since the two that run Ray's tests often wait. tests/conftest.py makes the groups.
PARALLEL := --numprocesses 4 --dist loadgroup --no-loadscope-reorder
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL)

.PHONY: setup models demo test test-quick test-pretend-gpu test-gpu test-oldest lint docs

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@# On all cores, and without the largest parts that are seldom imported. A few files that packages ship are not meant to compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|rllib|transformers/models|databricks|devtools)/' .venv/lib || true
	touch $@

# The tests that need real weights read them from Hugging Face's cache, with no network.
models: .venv/models

.venv/models: | setup
	for model in distilbert/distilgpt2 distilbert/distilbert-base-uncased; do \
		$(BIN)/hf download --quiet $$model --include '*.json' --include '*.txt' --include model.safetensors || exit; \
	done
	touch $@

demo: setup
	$(BIN)/python -m orchestrator run examples/digits/config.yaml resources.gpus=none

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: setup
	$(BIN)/python docs/reference.py

# The first two each leave a core idle.
test: models
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint test-pretend-gpu
	$(PYTEST) --durations 40 -m 'not gpu'

test-quick: models
	$(PYTEST) -m 'not ray and not gpu'

# In a pytest of its own, since the pretend GPU changes torch for good.
test-pretend-gpu: setup
	tests/support/pretend_gpu/run env $(PYTEST) --numprocesses 3 tests/gpu -m 'not real_gpu'

# One test at a time, since some fill a card.
test-gpu: setup
	$(BIN)/python -m pytest tests/gpu -m 'not pretend_gpu' -p tests.support.gpu_report --gpu-report gpu-report.txt

# Every lower bound in pyproject.toml as an exact version, over a whole install, since the test tools ask for newer ones.
# safetensors is left out: transformers refuses to be imported with an old one.
test-oldest: models
	$(PYTHON) -m venv --clear .venv/oldest
	.venv/oldest/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -o '"[^"]*>=[^"]*"' | sed '/safetensors/d; s/"//g; s/>=/==/; s/,<.*//' \
		| xargs .venv/oldest/bin/python -m pip install --quiet
	OMP_NUM_THREADS=1 .venv/oldest/bin/python -m pytest $(PARALLEL) -m 'not ray and not gpu'
