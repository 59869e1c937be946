# Each target makes the environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
VLLM = .venv-vllm
BENCH = $(VLLM)

.PHONY: demo test test-slow test-vllm test-gpu test-gvisor test-cpython lint bench bench-gpu soak fuzz compat

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "$(TORCH)" --editable ".[examples]"
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(VENV)/bin/pip install --quiet --editable ".[test,lint,ray]"
	touch $@

# vLLM lists what every device needs before torch, and what only CUDA needs after it.
$(VLLM)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-deps vllm==0.35.0
	sed -n '/^Requires-Dist: torch==/q; s/^Requires-Dist: //p' \
		$(VLLM)/lib/*/site-packages/vllm-*.dist-info/METADATA >$(VLLM)/requirements.txt
	$(VLLM)/bin/pip install --quiet --no-warn-conflicts "$(TORCH)" --editable ".[ray]" \
		--requirement $(VLLM)/requirements.txt pytest pytest-timeout hypothesis \
		--editable tests/vllm/cpu_platform
	touch $@

$(BENCH)/.bench: $(VLLM)/.ready
	$(BENCH)/bin/pip install --quiet --no-warn-conflicts mpi4py mpich matplotlib ml_dtypes
	touch $@

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -m slow $(ARGS)

test-vllm: $(VLLM)/.ready
	$(VLLM)/bin/python -m pytest tests/vllm $(ARGS)

test-gpu: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -m gpu $(ARGS)

# The shell is process 1 there, and reaps orphans.
test-gvisor: $(VENV)/.dev
	runsc --root=$$(mktemp -d) --network=none --ignore-cgroups do sh -c '"$$@"; exit' sh \
		$(VENV)/bin/python -m pytest -m "not slow" $(ARGS)

test-cpython: $(VENV)/.dev
	cd tests && $(abspath $(VENV))/bin/python -m unittest cpython_suite $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: export PYTHONPATH = examples:tests
bench: $(BENCH)/.bench
	$(BENCH)/bin/mpiexec -launcher fork -hosts 127.0.0.1 -n 2 $(BENCH)/bin/python benchmarks/bench_broadcast.py $(ARGS)
	$(BENCH)/bin/python benchmarks/bench_broadcast_limits.py
	$(BENCH)/bin/python benchmarks/bench_weights.py
	$(BENCH)/bin/python benchmarks/bench_engines.py
	$(BENCH)/bin/python benchmarks/bench_server.py
	$(BENCH)/bin/python benchmarks/bench_ray.py
	$(BENCH)/bin/python benchmarks/bench_rng_tensors.py
	$(BENCH)/bin/python benchmarks/bench_vllm.py
	$(BENCH)/bin/python benchmarks/bench_vllm_faults.py

bench-gpu: $(VENV)/.demo
	$(VENV)/bin/python benchmarks/bench_gpu.py

soak: $(VENV)/.dev
	$(VENV)/bin/python tests/soak.py $(ARGS)

fuzz: $(VENV)/.dev
	$(VENV)/bin/pip install --quiet atheris
	$(VENV)/bin/python tests/fuzz_decoder.py -max_total_time=120 $(ARGS)

compat:
	bash .ci/compat $(ARGS)
