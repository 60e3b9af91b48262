PYTHON ?= python3
HOST := 127.0.0.1
PORT ?= 8000

ifeq ($(OS),Windows_NT)
$(error Nextpick does not run on native Windows: use WSL 2 or Docker)
endif

# An installed uv is used if it is 0.9 or later, which can fetch Python 3.14.
UV := $(shell uv --version 2>/dev/null | grep -Eq '^uv ([1-9]|0\.(9|[1-9][0-9]))' && echo uv || echo .uv/bin/uv)
BOOTSTRAP := $(filter .uv/%,$(UV))
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

# uv installs no bytecode. If Python may not cache it either, every process recompiles PyTorch.
unexport PYTHONDONTWRITEBYTECODE

BENCH_DATA ?= ../shared/data

.PHONY: run test test-slow test-faults test-lowest lint update-constraints bench bench-bulk bench-soak bench-rules bench-scale bench-import bench-sessions bench-quality bench-repeats bench-papers bench-epochs

# A DATA that names one file may hold spaces; otherwise it is a list of files.
run: .venv/.installed
	@if [ -f "$$DATA" ]; then set -- "$$DATA"; else set -- $$DATA; fi; \
	exec $(BIN)/nextpick run --host $(HOST) --port $(PORT) \
		$${ITEMS:+--items "$$ITEMS"} $${USERS:+--users "$$USERS"} "$$@"

test: .venv/.installed-test
	$(PYTEST) --dist loadfile --ignore tests/faults -m 'not slow'

test-slow: .venv/.installed-test
	$(PYTEST) --dist loadfile --ignore tests/faults -m slow

test-faults: .venv/.installed-test
	$(PYTEST) tests/faults

# Runs `test` in a separate environment, with each dependency at its lower bound.
test-lowest: BIN := .venv-lowest/bin
test-lowest: | $(BOOTSTRAP)
	$(UV) venv --quiet --clear .venv-lowest
	$(UV) pip install --quiet --python .venv-lowest --resolution lowest-direct -e '.[test]'
	$(PYTEST) --dist loadfile --ignore tests/faults -m 'not slow'

update-constraints: | $(BOOTSTRAP)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-annotate \
		--custom-compile-command 'make update-constraints' pyproject.toml -o constraints.txt

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.serving $(or $(DATA),$(BENCH_DATA)/gowalla/train.csv.gz)

bench-sessions: .venv/.installed-bench
	$(BIN)/python -m benchmarks.serving $(or $(DATA),$(BENCH_DATA)/diginetica/train.csv.gz)

bench-bulk: .venv/.installed-bench
	$(BIN)/python -m benchmarks.bulk $(or $(DATA),$(BENCH_DATA)/gowalla/train.csv.gz)

bench-soak: .venv/.installed-bench
	$(BIN)/python -m benchmarks.soak

bench-import: .venv/.installed-bench
	$(BIN)/python -m benchmarks.importing

bench-rules: .venv/.installed-bench
	$(BIN)/python -m benchmarks.rules $(or $(DATA),.nextpick)

bench-scale: .venv/.installed-bench
	$(BIN)/python -m benchmarks.scale

bench-quality: .venv/.installed-bench
	$(BIN)/python -m benchmarks.quality $(BENCH_DATA)

bench-repeats: .venv/.installed
	$(BIN)/python -m benchmarks.repeats $(DATA)

bench-papers: .venv/.installed
	$(BIN)/python -m benchmarks.papers.run $(BENCH_DATA)

bench-epochs: .venv/.installed .benchmarks/recbole/.installed
	$(BIN)/python -m benchmarks.epochs $(BENCH_DATA) .benchmarks/recbole/bin/python

# RecBole needs releases of NumPy and SciPy that have no Python 3.14 build.
.benchmarks/recbole/.installed: benchmarks/recbole.txt .venv/.installed
	$(UV) venv --quiet --clear --no-project --python 3.11 .benchmarks/recbole
	$(UV) pip install --quiet --python .benchmarks/recbole -r benchmarks/recbole.txt \
		$$(grep -o '^torch==[^ ]*' constraints.txt)
	@touch $@

# Runs outside the checkout, where pyenv would read .python-version and refuse to start python3.
.uv/bin/uv:
	@cd / && { $(PYTHON) -m pip install --quiet --target "$(CURDIR)/.uv" uv 2>/dev/null || \
		{ $(PYTHON) -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet uv; }; } || \
		{ echo "Cannot install uv with $(PYTHON)'s pip: install uv, then run make again." >&2; exit 1; }

.venv/.created: .python-version | $(BOOTSTRAP)
	@echo "Installing into .venv; this takes about a minute."
	@$(UV) venv --quiet --clear --seed .venv
	@$(BIN)/python -m app.platform_support
	@touch $@

# On Linux, the default PyTorch brings gigabytes of CUDA. With no GPU, try the CPU build first.
.venv/.installed: .venv/.created pyproject.toml constraints.txt | $(BOOTSTRAP)
	@command -v nvidia-smi >/dev/null || \
		UV_HTTP_RETRIES=0 $(INSTALL) --no-deps --torch-backend cpu torch 2>/dev/null || true
	@$(INSTALL) -e .
	@$(BIN)/python -c 'import models.ops.kernels'  # compiles them
	@touch $@

.venv/.installed-%: .venv/.installed
	@$(INSTALL) -e '.[$*]'
	@touch $@
