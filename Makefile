PYTHON ?= python3
BIN := .venv/bin
LIBRARIES := .venv/libraries
# A strict editable install links each file, which mypy needs, so it is repeated when a file is added.
INSTALL := install --quiet -c constraints.txt --config-settings editable_mode=strict -e
SOURCES := pyproject.toml constraints.txt $(shell find trainer callbacks loggers -name '*.py')

.PHONY: demo test test-slow test-lowest test-libraries test-simulated-gpu lint bench bench-libraries bench-gpu

demo: .venv/examples.installed
	$(BIN)/treadle fit --config examples/digits/config.yaml

test: .venv/dev.installed
	$(BIN)/pytest -n auto --dist worksteal -m "not slow"

test-slow: .venv/dev.installed
	$(BIN)/pytest -n auto --dist worksteal -m slow

# The tests that depend on the packages in lowest.txt, with those at their lower bounds. `make test` has the newest.
test-lowest: .venv/dev.installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/lowest -r tests/config/lowest.txt
	PYTHONPATH=$(CURDIR)/.venv/lowest $(BIN)/pytest -n auto --dist worksteal -m "not slow" tests/config tests/callbacks \
		tests/checkpoints/test_hyperparameters.py tests/loggers/test_folder_loggers.py tests/loggers/test_logging_a_run.py

# Quick-starts of libraries that are built on Lightning, under both loops. Those get an environment of their own.
test-libraries: $(LIBRARIES)/installed
	$(LIBRARIES)/bin/pytest -n auto --dist worksteal tests/lightning_libraries/test_quick_starts.py

# Needs g++ and a CPU-only torch. run.py builds the simulator in build/, when its sources or torch change.
test-simulated-gpu: .venv/dev.installed
	$(BIN)/python tests/simulated_gpu/run.py -m pytest -n auto --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p treadle
	$(BIN)/mypy tests/typed_user.py
	$(BIN)/lint-imports

bench: .venv/dev.installed
	$(BIN)/python benchmarks/models.py --autotune
	for name in loop scale compiled callbacks checkpoints startup distributed results reports; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

bench-libraries: $(LIBRARIES)/installed
	$(LIBRARIES)/bin/python benchmarks/libraries.py

bench-gpu: .venv/dev.installed
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else f'torch {torch.__version__} sees no GPU.')"
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/loop.py --device cuda
	$(BIN)/python benchmarks/compiled.py --device cuda

.venv/%.installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip $(INSTALL) '.[$*]'
	touch $@

$(LIBRARIES)/installed: $(SOURCES) tests/lightning_libraries/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/pip $(INSTALL) . -r tests/lightning_libraries/requirements.txt
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
