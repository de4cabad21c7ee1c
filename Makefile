PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Only what gets imported is worth compiling to bytecode, and that must then be kept.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/pip install --quiet --no-compile
PINNED := $(PIP) --constraint requirements/constraints.txt
OVERLAYS := $(patsubst requirements/overlay-%.txt,$(VENV)/overlays/%/.installed,$(wildcard requirements/overlay-*.txt))
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup

.PHONY: demo test lint bench

demo: $(VENV)/.demo
	$(BIN)/batchpact run -- $(BIN)/python examples/trl_grpo.py
	$(BIN)/python examples/merge_rollouts.py
	@# Both exit with 1, since they find something.
	$(BIN)/batchpact check examples/faulty_producers; test $$? = 1
	$(BIN)/batchpact fix --diff examples/faulty_producers; test $$? = 1
	$(BIN)/python examples/verl_batches.py

test: $(VENV)/.dev $(OVERLAYS)
	PYTHONPATH=$(VENV)/overlays/tensordict-newest $(PYTEST) -m tensordict
	PYTHONPATH=$(VENV)/overlays/triton-oldest $(PYTEST) -m triton
	$(PYTEST)

# mypy and import-linter can't follow `package-dir`, so they see the source through a link named batchpact.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/batchpact" && cd "$$link" && \
	PYTHONPATH=. "$(CURDIR)/$(BIN)/lint-imports" --no-logo --no-cache batchpact/pyproject.toml && \
	MYPYPATH=. "$(CURDIR)/$(BIN)/mypy" --strict --config-file batchpact/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(foreach part,cli codemods contracts stubs triton_kernels,-p batchpact.$(part))

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ONLY)

$(VENV)/.package: pyproject.toml requirements/constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PINNED) --editable '.[torch]'
	touch $@

$(VENV)/.demo: $(VENV)/.package requirements/demo.txt requirements/demo-no-deps.txt
	$(PINNED) --requirement requirements/demo.txt
	$(PINNED) --no-deps --requirement requirements/demo-no-deps.txt
	touch $@

$(VENV)/.dev: $(VENV)/.demo requirements/dev.txt requirements/dev-no-deps.txt
	$(PINNED) --requirement requirements/dev.txt
	$(PINNED) --no-deps --ignore-requires-python --requirement requirements/dev-no-deps.txt
	touch $@

$(VENV)/.bench: $(VENV)/.dev requirements/bench.txt requirements/bench-no-deps.txt
	$(PINNED) --requirement requirements/bench.txt
	$(PINNED) --no-deps --requirement requirements/bench-no-deps.txt
	touch $@

$(VENV)/overlays/%/.installed: requirements/overlay-%.txt | $(VENV)/.package
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) --requirement $<
	touch $@
