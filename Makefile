PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv

.PHONY: install demo test test-slow lint

install: .venv/installed

demo: install
	$(BIN)/ehrscale demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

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
