PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Ray starts many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

DATA ?= ~/data

.PHONY: run results setup lint test test-quick test-cluster test-ray-up test-gpu

run: .venv/.run
	$(BIN)/raydebias tune --space search_spaces/meta_mixup.yaml

results: setup
	$(BIN)/python benchmarks/results.py $(DATA)

setup: .venv/.dev

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not cluster and not ray_up and not gpu"

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not cluster and not ray_up and not gpu"

test-cluster: setup
	$(BIN)/pytest -n 2 -m cluster

test-ray-up: setup
	$(BIN)/python -c "import timm; timm.create_model('vit_small_patch14_reg4_dinov2.lvd142m', pretrained=True)"
	$(BIN)/pytest -x -m ray_up

test-gpu: setup
	$(BIN)/pytest -m gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.run
