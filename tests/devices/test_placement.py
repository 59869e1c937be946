"""Which device a rank, a thread and a result get, and which backend a group does."""

import asyncio
import concurrent.futures
import json
import os
import socket
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from devices.groups import apart, module_of

import safeproc
from safeproc import broadcast, rng

from harness import run_command, run_ranks
from probes import Probe

ONE_TASK = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_TASKS_PER_NODE": "1"}


def as_owner(kind, work):
    [result] = run_ranks(lambda *_: (module_of(kind), work())[1], 1, init=False)
    return result


def launch(kind, **options):
    return safeproc.launch(Probe, preload=["toy_device"] * (kind == "toy"), **options)


def bootstrapped(kind, variables_of, size=2, hosts=1, **options):
    """Each rank's device, local rank and whether device tensors have a backend of their own."""

    def work(rank, store):
        module_of(kind)
        if rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                store.set("port", str(probe.getsockname()[1]))
        socket.gethostname = lambda: f"host{rank * hosts // size}"
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=store.get("port").decode())
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), **variables_of(rank))
        me = safeproc.bootstrap(**options)
        got = broadcast.all_gather_object(torch.full((2,), rank, device=me.device))
        assert [each.tolist() for each in got] == [[each] * 2 for each in range(size)]
        return str(me.device), me.local_rank, bool(broadcast._channel_of(None).device_type)

    return run_ranks(work, size, init=False)


def test_hosts_count_their_ranks_where_the_launcher_does_not_say(toy):
    expected = [("toy:0", 0, True), ("toy:1", 1, True)] * 2
    assert (
        bootstrapped(toy, lambda rank: {"TOY_VISIBLE_DEVICES": "ab"[rank // 2]}, 4, 2) == expected
    )


def test_one_device_that_all_ranks_see(kind):
    one = {"TOY_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}
    assert bootstrapped(kind, lambda _: one) == [("cpu", 0, False), ("cpu", 1, False)]
    shared = bootstrapped(kind, lambda _: one, device=0)
    assert shared == [(f"{kind}:0", 0, False), (f"{kind}:0", 1, False)]


def test_one_device_for_each_rank(kind):
    def variables_of(rank):
        own = {"TOY_DEVICES": "1", "TOY_VISIBLE_DEVICES": str(rank), "CUDA_VISIBLE_DEVICES": "0"}
        return own | (apart(rank) if kind == "cuda" else {})

    assert bootstrapped(kind, variables_of) == [(f"{kind}:0", rank, True) for rank in (0, 1)]


def test_ranks_with_and_without_a_device_agree_on_gloo(toy):
    places = bootstrapped(toy, lambda rank: {"TOY_DEVICES": str(2 * rank)}, hosts=2)
    assert places == [("cpu", 0, False), ("toy:0", 0, False)]


def test_with_no_meeting_a_local_rank_is_enough(toy):
    def work():
        os.environ.update(RANK="5", WORLD_SIZE="8", LOCAL_RANK="1")
        return str(safeproc.bootstrap().device)

    assert as_owner(toy, work) == "toy:1"


@pytest.mark.parametrize(
    ("variables", "device"),
    [
        ({f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID")} | ONE_TASK, "toy:1"),
        ({"TOY_DEVICES": "1", "NVIDIA_VISIBLE_DEVICES": "all"}, "cpu"),
    ],
    ids=["srun's lone task", "a container"],
)
def test_what_holds_for_all_ranks_does_not_put_them_on_one_device(toy, variables, device):
    def work():
        os.environ.update(variables)
        return str(safeproc.bootstrap(1, 2).device)

    assert as_owner(toy, work) == device


def test_every_thread_is_on_the_workers_device(kind):
    def work(rank, store):
        module = module_of(kind)
        early = concurrent.futures.ThreadPoolExecutor(1)
        assert early.submit(module.current_device).result() == 0
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        me = safeproc.bootstrap(device=module.device_count() - 1)
        assert asyncio.run(asyncio.to_thread(module.current_device)) == me.device.index
        got = early.submit(broadcast.broadcast_object, torch.ones(2, device=me.device)).result()
        found = early.submit(rng.default_generator, kind).result()
        return got.device == me.device and found is module.default_generators[me.device.index]

    assert run_ranks(work, init=False) == [True, True]


@pytest.mark.slow
def test_where_results_land(kind):
    def make():
        return {"made": torch.ones(2, device=safeproc.current_worker().device)}

    def work():
        module = module_of(kind)
        with launch(kind, device=module.device_count() - 1) as engines:
            on_host = engines.options(device=" CPU")
            assert on_host[0].call("run", make)["made"].is_cpu
            assert on_host.options(timeout=60).submit("run", make).result()[0]["made"].is_cpu
            assert not module.is_initialized()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(2):
                    [result] = on_host.options(device=None).call("run", make)
            assert result["made"].device == torch.device(kind, 0)
            last = torch.device(kind, module.device_count() - 1)
            assert engines.options(device=last).call("run", make)[0]["made"].device == last
            with pytest.raises(ValueError, match="out of range"):
                engines.options(device=99)
        return ["options(device=" in str(each.message) for each in caught].count(True)

    assert as_owner(kind, work) == 1


@pytest.mark.slow
def test_a_lost_device_is_a_death_and_a_curable_error_is_not(kind):
    def lose_the_device():
        tensor = torch.ones(2, device=kind)
        if kind == "toy":
            sys.modules["toy_device"].fault.append("an assertion")
        try:
            tensor[torch.tensor([5], device=kind)].tolist()
        except RuntimeError:
            raise ValueError("the engine's own words") from None

    def work():
        with launch(kind, device=0, max_restarts=1) as engines:
            with pytest.raises(safeproc.RemoteError, match="memory"):
                engines.call("run", lambda: torch.ones(1, device=kind).new_empty(1 << 45))
            with pytest.raises(
                safeproc.WorkerDiedError, match=r"(?s)cannot be used again.*own words"
            ):
                engines.call("run", lose_the_device)
            return engines.call("run", lambda: torch.ones(2, device=kind).sum().item())

    assert as_owner(kind, work) == [2]


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_the_self_test_on_a_gpu():
    command = [sys.executable, "-m", "safeproc", "doctor", "--self-test", "--json"]
    report = json.loads(run_command(command, timeout=280).stdout)
    assert all("nccl" in rank["backends"] for rank in report["ranks"])


@pytest.mark.slow
def test_launch_gives_each_rank_its_device_and_the_group_their_backend(toy):
    def share():
        device = safeproc.current_worker().device
        got = broadcast.broadcast_object(torch.ones(3, device=device))
        return str(got.device), dist.group.WORLD.sizes, sys.modules["toy_device"].used

    def work():
        with launch(toy, world_size=2) as engines:
            return engines.call("run", share)

    assert as_owner(toy, work) == [("toy:0", [1, 12], {0}), ("toy:1", [1, 12], {1})]
