PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The tests of one file share servers and fixtures, so they stay in one process.
# With more threads than cores, OpenMP's busy waiting slows the processes several times over.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile

.PHONY: bytecode demo test test-slow lint

demo: .venv/installed
	$(BIN)/avsweep run demo

test: bytecode
	$(PYTEST) --numprocesses 2 -m 'not slow'

# These tests also wait for servers and timeouts, so a third process keeps two cores busy.
# In the order of collection, the longest test does not start last.
test-slow: bytecode
	$(PYTEST) --numprocesses 3 -m slow --no-loadscope-reorder

# The tests start hundreds of processes, which may be set not to write bytecode themselves.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q models orchestrator reports search_spaces trainables

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --editable '.[dev]'
	touch $@
