PYTHON := .venv/bin/python
PYTEST := OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses 2 --dist worksteal
MODEL ?= model
PORT ?= 8000

.PHONY: demo page test test-all gpu-check

.venv/installed: requirements.txt pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet -r requirements.txt
	touch $@

# A finished stage is kept, so a second call only exports and reports again.
demo: .venv/installed
	$(PYTHON) train.py --stage mle --dataset synthetic
	$(PYTHON) train.py --stage rl --dataset synthetic
	$(PYTHON) export.py --run runs/synthetic --out $(MODEL)
	$(PYTHON) infer.py $(MODEL)/test_input.png --model $(MODEL) --pref 1,0 --pref 0,1

# Serves examples/ alone, and to this machine alone.
page:
	@test -f $(MODEL)/model.json || { echo "error: no exported model in $(MODEL); run 'make demo', or pass MODEL=FOLDER" >&2; exit 1; }
	cd examples/browser && npm install --ignore-scripts --no-package-lock --no-audit --no-fund
	ln -sfn "$$(realpath -e $(MODEL))" examples/model
	@echo "Open http://127.0.0.1:$(PORT)/browser/"
	python3 -m http.server $(PORT) --bind 127.0.0.1 --directory examples

test: .venv/installed
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTEST) -m "not slow"

# Also what is slow and seldom breaks: kills, every backbone, real servers and browsers, the lowest versions.
test-all: test
	$(PYTEST) -m slow

# The first two lines need no onnxruntime.
gpu-check: .venv/installed
	$(PYTHON) benchmarks/gpu_parity.py --only sampler
	$(PYTHON) benchmarks/speed.py --device cuda --rounds 5 --only mimic --only pytorch
	$(PYTHON) benchmarks/speed.py --device cuda --rounds 5 --only onnx
	$(PYTHON) benchmarks/gpu_parity.py --only exports

include benchmarks/results.mk
