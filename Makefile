PYTHON ?= python3
BIN := .venv/bin
# Under a lock, since two targets that may run at once need it.
BUILD_VLLM := flock scripts/build-vllm.sh scripts/build-vllm.sh
# Daemons and engines start several times faster with their bytecode cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm test-sglang test-gpu test-systemd lint stubs bench soak

demo: .venv/ready
	$(BIN)/kvd demo

test: .venv/ready
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

test-vllm:
	$(BUILD_VLLM)
	.venv-vllm/bin/python -m pytest -q tests/connectors/vllm

test-sglang:
	scripts/build-sglang.sh
	$(BUILD_VLLM)
	.venv-sglang/bin/python -m pytest -q tests/connectors/sglang

test-gpu:
	scripts/test-gpu.sh

test-systemd:
	scripts/test-systemd.sh

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/stubs.sh --check

stubs:
	scripts/stubs.sh

bench: .venv/ready
	scripts/bench-peers.sh

SOAK_SECONDS ?= 600
SOAK_SEED ?= 1
soak: .venv/ready
	$(BIN)/python -m tests.soak --seconds $(SOAK_SECONDS) --seed $(SOAK_SEED)

# Without a GPU, torch's CPU build goes in first: it spares several GB of CUDA.
.venv/ready: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[demo,dev]'
	touch $@
