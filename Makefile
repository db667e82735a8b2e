PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-cpu test-fuzz test-cuda test-mps lint docs

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The test processes share the cores, so their idle threads must not spin.
test: export OMP_WAIT_POLICY = PASSIVE
# The shorter suites run beside test-cpu, whose last files leave a core idle.
test: .venv/installed
	$(MAKE) --jobs 2 --output-sync test-cpu test-fuzz test-cuda test-mps

test-cpu: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --ignore tests/fuzz

# The fuzz tests get kernels of their own, which check every index.
test-fuzz: .venv/installed
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=build/checked-kernels \
		$(BIN)/python -m pytest -q tests/fuzz

# A simulated device patches torch until the process exits, so each gets its own.
test-cuda test-mps: test-%: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --simulate-device $* tests

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.15.0 --editable ".[dev]"
	touch $@
