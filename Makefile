PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
DOMAINS ?= $(patsubst trainers/domains/%/schema.py,%,$(wildcard trainers/domains/*/schema.py))
# One more than there are cores, since many tests wait for processes that sleep.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

.PHONY: help run test lint format docs gpu bench bench-data bench-launcher kills acceptance omniglot \
	accuracy noisy-labels large reference install-test oldest-test hydra-test slurm-test check-options \
	bench-sweeps domains-test browser-test bench-checkpoints bench-fsdp s3-test slow-test

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-16s %s\n", $$1, $$2}' Makefile

run: $(VENV)/.base ## Train the default job; add overrides with ARGS="optimizer=adamw"
	$(BIN)/python -m launcher $(ARGS)

test: $(VENV)/.dev ## Run the tests; they need no data, network or GPU
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal \
		-m "not slow" $(ARGS)

slow-test: ## Run the few slow tests that make test leaves out; CI runs both
	$(MAKE) test ARGS="-m slow $(ARGS)"

lint: $(VENV)/.dev ## Check style, types and layers
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev ## Fix style
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(VENV)/.dev ## Write docs/keys.md from the schema
	$(BIN)/python -m scripts.key_reference > docs/keys.md

bench: $(VENV)/.dev ## Time the head against a plain-autograd baseline and the bare products
	$(BIN)/python -m benchmarks.head $(ARGS)

gpu: $(VENV)/.dev ## On a CUDA machine, run its tests, the main job and the benchmarks in ten minutes
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench-data: $(VENV)/.dev ## Time the image loaders against torchvision's, and opening large indexes
	$(BIN)/python -m benchmarks.loaders
	$(BIN)/python -m benchmarks.indexes
	$(BIN)/python -m benchmarks.data_changes

bench-launcher: $(VENV)/.dev ## Time the loop, start-up, sweeps and listings
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.runs
	$(BIN)/python -m benchmarks.code_changes
	$(BIN)/python -m benchmarks.plugin

bench-sweeps: $(VENV)/.dev ## Time a sweep against Lightning's, and count the steps that halving saves
	$(BIN)/python -m pip install -q -e '.[bench-sweeps]'
	$(BIN)/python -m benchmarks.sweep_cost
	$(BIN)/python -m benchmarks.halving

bench-fsdp: $(VENV)/.dev ## Compare a rank's peak memory under FSDP and DDP; needs 20 GiB of memory
	$(BIN)/python -m benchmarks.fsdp $(ARGS)

bench-checkpoints: $(VENV)/.dev ## Time how long a checkpoint holds up training; needs 6 GiB of memory
	$(BIN)/python -m benchmarks.checkpoints $(ARGS)

kills: $(VENV)/.dev ## Kill runs 100 times, and compare them with unbroken ones
	$(BIN)/python -m pytest -q -n 0 -s tests/runs/test_kills.py --kills 50

acceptance: $(VENV)/.dev ## Run the recipes on the real data sets in DATA=folder; downloads models
	$(BIN)/python -m pytest -q -n 0 -s tests/acceptance --data "$(DATA)" $(ARGS)

omniglot: $(VENV)/.base ## Train on DATA=folder with omniglot_train/, omniglot_verify/ and pairs.txt
	$(BIN)/python -m launcher experiment=omniglot "dataset.path=$(DATA)/omniglot_train" \
		"eval.targets=$(DATA)/pairs.txt" "eval.images=$(DATA)/omniglot_verify" $(ARGS)

accuracy: ## The same on six seeds, for our head in fp32 and int8 and for the usual design
	$(MAKE) omniglot ARGS="-m -cd benchmarks/conf seed=0,1,2,3,4,5 head=partial_fc,usual \
		head.sample_rate=0.2 sweep.parallel=2 $(ARGS)"
	$(MAKE) omniglot ARGS="-m seed=0,1,2,3,4,5 head.dtype=int8 head.momentum=0 head.lr_scale=10 \
		sweep.parallel=2 $(ARGS)"

noisy-labels: $(VENV)/.base ## The same with 10% of the labels swapped, for sub-centers and filtering
	rm -rf outputs/noisy-labels-data
	$(BIN)/python -m benchmarks.noisy_labels "$(DATA)/omniglot_train" outputs/noisy-labels-data > /dev/null
	$(BIN)/python -m launcher -m experiment=omniglot dataset.path=outputs/noisy-labels-data \
		"eval.targets=$(DATA)/pairs.txt" "eval.images=$(DATA)/omniglot_verify" seed=0,1,2 \
		head.sub_centers=1,3 head.filter_threshold=null,0.4 sweep.parallel=2 $(ARGS)

large: $(VENV)/.base ## Train, pause and resume 32M classes; needs 17 GiB of memory and 31 of disk
	rm -rf outputs/large
	$(BIN)/launcher dataset=synthetic dataset.num_classes=32e6 model.embedding_size=512 \
		head.dtype=int8 head.momentum=0 head.lr_scale=10 \
		trainer.batch_size=128 trainer.duration=6steps trainer.stop_after=3 \
		trainer.workers=1 log.every=1 log.memory=true checkpoint.keep=1 output_dir=outputs/large
	$(BIN)/launcher resume outputs/large

reference: $(VENV)/.dev ## Compare with a fuller set of other systems' numbers, in DATA=folder
	$(BIN)/python -m pytest -q tests/training/test_references.py --reference "$(DATA)"

install-test: $(VENV)/.dev ## Follow the README, the tutorial and the examples from a wheel and a git URL
	scripts/install-test.sh "$(abspath $(BIN))/python"

domains-test: $(VENV)/.dev ## Delete each of DOMAINS from a copy of the tree, and test the other domains
	for domain in $(DOMAINS); do \
		$(BIN)/python -m scripts.without_domain $$domain -n $(WORKERS) $(ARGS) || exit 1; \
	done

oldest-test: ## Run the tests on the oldest release of each dependency that we accept
	mkdir -p .venv-oldest
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-oldest/constraints.txt
	PIP_CONSTRAINT=.venv-oldest/constraints.txt $(MAKE) test slow-test VENV=.venv-oldest

hydra-test: $(VENV)/.dev ## Run the config tests on the newest pre-release of Hydra
	$(BIN)/python -m pip install -q --pre --upgrade --target $(VENV)/newest-hydra hydra-core
	PYTHONPATH=$(abspath $(VENV))/newest-hydra $(MAKE) test slow-test \
		ARGS="tests/config tests/sweeps tests/test_api.py $(ARGS)"

slurm-test: $(VENV)/.dev ## Run the Slurm tests on a real, private Slurm; needs root
	scripts/slurm-test.sh "$(abspath $(BIN))/python" $(ARGS)

browser-test: $(VENV)/.dev ## Test the report in the chromium on the PATH; screenshots go to outputs/
	$(BIN)/python -m pip install -q -e '.[browser-test]'
	$(BIN)/python -m pytest -q -n 0 tests/browser $(ARGS)

s3-test: $(VENV)/.dev ## Run the tests of remote_dir on a real S3 server on loopback; needs micromamba
	$(BIN)/python -m pip install -q -e '.[s3]'
	scripts/s3-test.sh "$(abspath $(BIN))/python" "$(abspath $(VENV))/seaweedfs" $(ARGS)

check-options: $(VENV)/.dev ## Check every shipped option and recipe
	scripts/check-options.sh $(BIN)/launcher

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[bench,dev,forecasting,mlflow,onnx,search,slurm,speech,text,timm,wandb]'
	@touch $@ $(VENV)/.base
