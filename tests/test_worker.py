import json
import os
import sys

import pytest
import torch

import safeproc
from safeproc import worker
from safeproc.process import _system, launcher_variable

from harness import LOOPBACK, run_command, run_ranks
from probes import Probe


def in_fresh_process(work, **variables):
    def prepared(rank, store):
        os.environ.update(variables)
        return work()

    return run_ranks(prepared, 1, init=False)[0]


def test_outside_a_worker():
    with pytest.raises(safeproc.SafeprocError, match="call bootstrap first"):
        safeproc.current_worker()


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": " 3 ", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "OMP_NUM_THREADS": "3,1"},
        {
            "OMPI_COMM_WORLD_RANK": "3",
            "OMPI_COMM_WORLD_SIZE": "4",
            "OMPI_COMM_WORLD_LOCAL_RANK": "1",
            "OMP_NUM_THREADS": "3",
        },
        {
            "SLURM_PROCID": "3",
            "SLURM_STEP_NUM_TASKS": "4",
            "SLURM_LOCALID": "1",
            "OMP_NUM_THREADS": "3",
        },
    ],
)
def test_the_launchers_environment(variables):
    def work():
        made = safeproc.bootstrap(seed=7, device="cpu")
        assert made is safeproc.current_worker() is safeproc.bootstrap()
        return made, torch.get_num_threads()

    expected = safeproc.Worker(3, 4, 1, torch.device("cpu"), 7, 3)
    assert in_fresh_process(work, **variables) == (expected, 3)


def test_arguments_win_and_give_the_stream_of_a_launched_rank():
    def work():
        return safeproc.bootstrap(1, 2, seed=7, threads=2).threads, torch.rand(2).tolist()

    with safeproc.launch(Probe, world_size=2, seed=7) as engines:
        launched = engines[1].call("run", torch.rand, 2).tolist()
    assert in_fresh_process(work, RANK="5", WORLD_SIZE="9", OMP_NUM_THREADS="7") == (2, launched)


def test_wrong_input(monkeypatch):
    with pytest.raises(ValueError, match="rank 2 does not fit"):
        safeproc.bootstrap(2, 2)
    with pytest.raises(TypeError, match="seed must be an integer"):
        safeproc.bootstrap(seed=1.5)
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(ValueError, match="RANK must be a whole number, not 'first'"):
        safeproc.bootstrap()


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "sys/fs/cgroup/pod/cpu.max": "150000 100000",
                "sys/fs/cgroup/pod/app/cpu.max": "800000 100000",
            },
            1.5,
        ),
        (
            {
                "proc/self/cgroup": "3:memory:/a\n2:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            0.5,
        ),
    ],
)
def test_cpu_quota(files, quota, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _system.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("quota", "variable", "given", "threads"),
    [(2, "", None, 1), (0.5, "", None, 1), (None, "", None, 32), (2, "3", None, 3), (2, "3", 4, 4)],
)
def test_ranks_share_the_quota_of_a_large_host(quota, variable, given, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(_system, "cpu_quota", lambda _: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with safeproc.launch(Probe, world_size=2, threads=given, start_method="fork") as engines:
        assert engines.call("run", torch.get_num_threads) == [threads] * 2


@pytest.mark.parametrize(
    ("gpus", "device", "expected"),
    [(2, None, "cuda:1"), (1, None, "cpu"), (2, " CUDA", "cuda:1"), (2, 0, "cuda:0")],
)
def test_the_choice_of_device(gpus, device, expected, monkeypatch):
    """The decision alone: the devices are made up."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    for module in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(module, "device_count", lambda: gpus)
    assert worker._pick_device(device, local_rank=1, siblings=2) == torch.device(expected)


@pytest.mark.slow
def test_under_torchrun_with_a_ddp_script(tmp_path):
    """The script differs from a plain one by its import and its call to bootstrap."""
    (tmp_path / "train.py").write_text(
        """
import json, sys, torch, safeproc
from safeproc.broadcast import broadcast_object_list

me = safeproc.bootstrap(seed=0, device="cpu")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    shared = [torch.rand(4), {"step": step}] if me.rank == 0 else [None, None]
    broadcast_object_list(shared, src=0)
    own = torch.rand(4)
    model(own + shared[0]).sum().backward()
    optimizer.step()
with open(f"{sys.argv[1]}/{me.rank}", "w") as file:
    json.dump([own.tolist(), shared[0].tolist(), shared[1], model.module.weight.tolist()], file)
"""
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [tmp_path / "train.py", tmp_path]
    run_command([*torchrun, *meeting, *script], env=LOOPBACK)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first[0] != second[0] and first[1:] == second[1:] and first[2] == {"step": 2}


@pytest.mark.parametrize(("node", "siblings"), [(0, 4), (1, 4), (2, 3)])
def test_sruns_tasks_on_each_node_and_a_batch_script(node, siblings, monkeypatch):
    job = {"PROCID": 0, "NTASKS": 11, "NODEID": node, "STEP_TASKS_PER_NODE": "4(x2),3"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launcher_variable("world_size", 1) == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "11")
    assert launcher_variable("siblings", 1) == siblings
