PYTHON ?= python3
BIN := .venv/bin
# With .venv-oldest, the tests run at the dependencies' lower bounds.
TEST_ENV ?= .venv
TESTS ?= tests
# Without bytecode files, every subprocess would compile the package again.
# The third worker uses the time in which browser tests wait.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(TEST_ENV)/bin/pytest --numprocesses 3 --dist loadfile $(TESTS)

WHEEL_ENV ?= .venv-wheel

.PHONY: demo test test-slow lint docs setup server check-server check-wheel

demo: .venv/.installed
	$(BIN)/dissonance demo

test: $(TEST_ENV)/.extras
	$(PYTEST) -m 'not slow'

test-slow: $(TEST_ENV)/.extras
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	rm -rf build/manual
	mkdir -p build/manual
	cp -R *.md docs build/manual
	$(BIN)/zensical build --clean --strict

server:
	$(PYTHON) -m venv .venv-server
	.venv-server/bin/python -m pip install --quiet --requirement requirements-server.txt
	.venv-server/bin/python -m pip install --quiet --no-deps .

check-server: server
	.venv-server/bin/python tests/check_server_install.py

check-wheel:
	rm -rf dist
	$(PYTHON) -m venv --clear $(WHEEL_ENV)
	$(WHEEL_ENV)/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(WHEEL_ENV)/bin/python -m pip install --quiet dist/*.whl
	$(WHEEL_ENV)/bin/python tests/check_installed.py

setup: .venv/.extras

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.extras: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[cluster,dev,postgres]'
	touch $@

.venv-oldest/.extras: .venv/.installed tools/make_oldest_environment.py
	$(BIN)/python tools/make_oldest_environment.py .venv-oldest
	touch $@
