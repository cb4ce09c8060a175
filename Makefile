PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --no-compile --prefer-binary
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# $(call create_venv,INTERPRETER,VERSION,DIRECTORY). PYENV_VERSION lets pyenv run a version that is not the selected one.
define create_venv
@PYENV_VERSION=$(2) $(1) -c '' 2>/dev/null || \
	{ echo 'Install Python $(2): there is no $(1) on the PATH. With uv, run: uv python install $(2)' >&2; exit 1; }
PYENV_VERSION=$(2) $(1) -m venv --clear $(3)
endef

# $(call create_overlay,DIRECTORY): an environment that sees .venv's packages under its own, so torch is installed once.
define create_overlay
$(BIN)/python -m venv --clear $(1)
$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/falsifier.pth"
endef

.PHONY: install demo test test-slow test-all test-cuda lint peers

install: .venv/installed-dev

.venv/created: .python-version
	$(call create_venv,$(PYTHON),$(PYTHON_VERSION),.venv)
	touch $@

.venv/installed-core: .venv/created pyproject.toml
	$(BIN)/python $(PIP_INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/created pyproject.toml
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@echo 'Compiling the renderer, once.'
	rm -rf .venv/warm-up && $(BIN)/falsifier render lead-brake --count 1 --out .venv/warm-up >/dev/null
	touch .venv/installed-core $@

demo: .venv/installed-core
	$(BIN)/falsifier run phantom-braking --set fog=0:0.5 --set sun_elevation=5:80 --budget 400

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

# The cuda extra needs an older numpy, so it gets an environment of its own. Without a GPU, the kernels are only compiled.
test-cuda: .venv/cuda/installed
	.venv/cuda/bin/python -c 'from numba import cuda'
	.venv/cuda/bin/python -m pytest tests/renderers/test_gpu_kernels.py tests/renderers/test_on_gpu.py -k 'not simulated'

.venv/cuda/installed: .venv/installed-dev
	$(call create_overlay,$(@D))
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[cuda]' nvidia-cuda-nvcc
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers of the benchmarks. RTAMT and argus need Python 3.12 and Marabou 3.11, so those get their own interpreters.
peers: .peers/attacks/installed .peers/search/installed .peers/monitors/installed .peers/verifiers/installed

.peers/%/installed: benchmarks/peers/%.txt .venv/installed-dev
	$(call create_overlay,$(@D))
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	touch $@

.peers/monitors/installed: benchmarks/peers/monitors.txt
	$(call create_venv,python3.12,3.12,$(@D))
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	pwd > $(@D)/lib/python3.12/site-packages/falsifier.pth
	touch $@

.peers/verifiers/installed: benchmarks/peers/verifiers.txt
	$(call create_venv,python3.11,3.11,$(@D))
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	touch $@
