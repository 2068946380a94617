PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv
KERNEL_TESTS := tests/features tests/cohorts/test_outcome.py tests/cohorts/test_papers.py \
	tests/test_kernels.py tests/test_subjects.py tests/reading/test_revisions.py tests/sources/test_synthetic.py \
	tests/evaluation/test_metrics.py::test_against_scikit_learn

.PHONY: install demo test test-slow coverage lint docs

install: .venv/installed

demo: install
	$(BIN)/ehrscale demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# Compiled kernels cannot be traced, so their tests run a second time, as plain Python.
coverage: install
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --numprocesses 2 --dist loadfile
	NUMBA_DISABLE_JIT=1 $(BIN)/coverage run -m pytest --numprocesses 2 -p tests.without_jit \
		-m "not slow and not needs_jit" -W ignore $(KERNEL_TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

docs: install
	$(BIN)/python -m ehrscale.manual

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

# Compiled bytecode makes imports three to four times faster.
.venv/installed: pyproject.toml uv.lock | $(UV)
	UV_PROJECT_ENVIRONMENT=.venv $(UV) sync --quiet --frozen --all-extras --compile-bytecode \
		--python "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	$(BIN)/python -m compileall -q ehrscale
	touch $@
