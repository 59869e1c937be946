import sys

import pytest

from harness import ROOT, run_command


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_gpu_benchmark_reaches_its_table_on_the_cpu():
    """Time on a GPU machine is short, so the benchmark must not first break there."""
    options = ["--device=cpu", "--rounds=1", "--repeats=1", "--max-mib=16"]
    command = [sys.executable, f"{ROOT}/benchmarks/bench_gpu.py", *options]
    table = run_command(command, env={"PYTHONPATH": ""}, timeout=280).stdout
    assert "2 ranks on the CPU" in table and table.count("(first ") == 3 * 5
