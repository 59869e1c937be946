# Each target makes the environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BENCH = .venv-bench
PEERS = mpi4py mpich matplotlib regex cachetools pydantic cbor2 blake3 py-cpuinfo \
	prometheus_client aiohttp uvloop pybase64 transformers

.PHONY: demo test test-gpu lint bench bench-gpu soak fuzz compat

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "$(TORCH)" --editable ".[examples]"
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(VENV)/bin/pip install --quiet --editable ".[test,lint,ray]"
	touch $@

$(BENCH)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet "$(TORCH)" --editable ".[ray,ml-dtypes]" $(PEERS)
	$(BENCH)/bin/pip install --quiet --no-deps vllm==0.35.0
	touch $@

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest $(ARGS)

test-gpu: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -m gpu $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: export PYTHONPATH = examples
bench: $(BENCH)/.ready
	$(BENCH)/bin/mpiexec -launcher fork -hosts 127.0.0.1 -n 2 $(BENCH)/bin/python benchmarks/bench_broadcast.py $(ARGS)
	$(BENCH)/bin/python benchmarks/bench_broadcast_limits.py
	$(BENCH)/bin/python benchmarks/bench_engines.py
	$(BENCH)/bin/python benchmarks/bench_server.py
	$(BENCH)/bin/python benchmarks/bench_ray.py
	$(BENCH)/bin/python benchmarks/bench_rng_tensors.py

bench-gpu: $(VENV)/.demo
	$(VENV)/bin/python benchmarks/bench_gpu.py

soak: $(VENV)/.dev
	$(VENV)/bin/python tests/soak.py $(ARGS)

fuzz: $(VENV)/.dev
	$(VENV)/bin/pip install --quiet atheris
	$(VENV)/bin/python tests/fuzz_decoder.py -max_total_time=120 $(ARGS)

compat:
	bash .ci/compat $(ARGS)
