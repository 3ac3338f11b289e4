PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= 2

.PHONY: demo docs federation test test-benchmarks test-core test-slow lint speed

demo: $(VENV)/.installed
	$(BIN)/python -m experiments.demo

federation: $(VENV)/.installed-flower
	$(BIN)/python -m experiments.federation.demo

test: $(VENV)/.installed-test
	$(BIN)/pytest -n $(JOBS) --dist loadfile

# What leans most on the internals of jax, for a second version of it.
test-core: $(VENV)/.installed-test
	$(BIN)/pytest -n $(JOBS) --dist loadfile tests/weights tests/compression/test_compress.py tests/regularizers/test_spectral.py \
		$(patsubst %,tests/optim/test_%.py,dlrt composition curvature second_order) \
		tests/objectives/test_objective.py::test_batch_norm_and_dropout_are_no_curvature \
		tests/ode/test_solve.py tests/attacks/test_gradient.py \
		tests/attacks/test_ensemble.py::test_the_ensemble_traces_under_every_transform

# Peers, pretrained weights, installation, killed processes and other long runs. Real data too, if ROBUSTLR_DATA names its folder.
test-slow: $(VENV)/.installed-test $(VENV)/.installed-peers $(VENV)/.installed-onnx $(VENV)/.installed-flower
	$(BIN)/pytest -n $(JOBS) --maxschedchunk 1 -m slow -rs

test-benchmarks: $(VENV)/.installed-test $(VENV)/.installed-onnx
	$(BIN)/pytest -n $(JOBS) -m benchmark

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

speed: $(VENV)/.installed-peers
	$(BIN)/python -m experiments.speed.steps $(OPTIONS)
	$(BIN)/python -m experiments.speed.text.steps $(OPTIONS)
	$(BIN)/python -m experiments.speed.wide_layer

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
