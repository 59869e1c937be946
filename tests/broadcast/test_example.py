import socket
import sys
from pathlib import Path

import pytest

from harness import LOOPBACK, run_command


@pytest.mark.slow
def test_the_example_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = Path(__file__).parents[2] / "examples/torchrun_broadcast.py"
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, example]
    out = run_command(command, env={**LOOPBACK, "NCCL_SOCKET_IFNAME": "lo"}).stdout
    steps = [line.split()[-2:] for line in out.splitlines() if "over shm" in line]
    assert len({ours for ours, _ in steps}) == 3 and all(ours == theirs for ours, theirs in steps)
