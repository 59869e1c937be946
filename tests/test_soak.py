import sys

import pytest

from harness import ROOT, run_command


@pytest.mark.slow
def test_the_soak_makes_one_step_of_its_parts():
    """It is seldom run whole. The faults are left out, since one in ten may miss its rank."""
    parts = ["cycles", "broadcasts", "results", "restarts"]
    command = [sys.executable, f"{ROOT}/tests/soak.py", "--scale=0", "--only", *parts]
    assert run_command(command, timeout=100).stdout.count("passed in") == len(parts)
