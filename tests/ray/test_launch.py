"""What is particular to `runtime="ray"`. The tests of engines run on both runtimes."""

import contextlib
import json
import os
import re
import signal
import socket
import types

import pytest
import torch

import safeproc
from safeproc.ray import _placement
from safeproc.ray._rank import _accept_owner

from harness import is_gone, python, run_command, started, wait_until
from probes import Probe, wait_for_file


def test_ranks_get_their_resources_and_share_one_stored_argument(ray, tmp_path):
    def look():
        import ray

        group = ray.util.get_current_placement_group().id.hex()
        return os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads(), group

    def stored_bytes():
        from ray._private import internal_api as info

        state = info.get_state_from_address(ray.get_runtime_context().gcs_address)
        return info.get_memory_info_reply(state).store_stats.object_store_bytes_used

    options = {"num_cpus": 2, "num_gpus": 1, "device": "cpu"}
    with safeproc.launch(Probe, world_size=2, runtime="ray", **options) as engines:
        gpus, threads, groups = zip(*engines.call("run", look), strict=True)
        assert (sorted(gpus), threads, len(set(groups))) == (["0", "1"], (2, 2), 1)

        before, size = stored_bytes(), 32 << 20
        engines.submit("run", wait_for_file, tmp_path / "gate")
        future = engines.submit("run", len, torch.ones(size, dtype=torch.uint8))
        assert round((stored_bytes() - before) / size) == 1
        (tmp_path / "gate").touch()
        assert future.result() == [size, size]
    wait_until(lambda: ray.available_resources().get("GPU") == 2)


@pytest.mark.parametrize(
    ("build", "devices", "gpus"),
    [
        ("cuda", [None] * 2, 1),
        ("cuda", [None] * 3, 0),
        ("cuda", ["CPU:0"], 0),
        ("", [None], 0),
        ("", ["cuda"], 1),
    ],
)
def test_when_ranks_reserve_a_gpu(ray, monkeypatch, build, devices, gpus):
    monkeypatch.setattr(_placement, "accelerator_type", lambda: build)
    plan = types.SimpleNamespace(devices=devices, world_size=len(devices), threads=None)
    assert _placement.needs_of(plan, None, None).get("GPU", 0) == gpus


def test_a_request_that_cannot_be_met_says_what_is_missing(ray, caplog):
    lacking = re.escape("3 x 1 GPU are needed, and the cluster has 2")
    with pytest.raises(safeproc.DeadlineError, match=lacking):
        safeproc.launch(Probe, world_size=3, runtime="ray", num_gpus=1, start_timeout=1)
    assert re.search(lacking, caplog.text)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_cpus": -1}, "num_cpus"),
        ({"num_gpus": "1"}, "num_gpus"),
        ({"start_method": "fork"}, "auto"),
        ({"device": "gpu"}, "write it as"),
    ],
)
def test_wrong_arguments(ray, options, text):
    with pytest.raises(ValueError, match=text):
        safeproc.launch(Probe, runtime=" Ray", **options)


def test_output_has_its_rank_and_the_drivers_death_frees_everything(ray):
    script = f"""
        import logging, time, ray, safeproc, probes
        ray.init(address={ray.get_runtime_context().gcs_address!r})
        engines = safeproc.launch(probes.Probe, runtime="ray", device="cpu")
        engines.call("run", lambda: print("hello", flush=True))
        time.sleep(600)
    """
    with started(python(script)) as driver:
        line = next(line for line in driver.stdout if "hello" in line)
        pid = int(re.search(r"Probe rank 0 pid=(\d+)", line)[1])
        driver.kill()
        wait_until(lambda: is_gone(pid), 60)
    wait_until(lambda: ray.available_resources().get("CPU") == 8, 60)


TWO_NODES = """
    import json, time, torch, safeproc, probes
    from loopback_ray import loopback_environment

    def look():
        dist = torch.distributed
        weights = safeproc.broadcast.broadcast_object(torch.full((1 << 18,), dist.get_rank() + 5.0))
        node = ray.get_runtime_context().get_node_id()
        return node, weights.mean().item(), safeproc.current_worker().local_rank

    with loopback_environment(), probes.two_ray_nodes() as (cluster, other):
        import ray

        options = {"world_size": 2, "runtime": "ray", "max_restarts": 1}
        with safeproc.launch(probes.Probe, **options) as group:
            nodes, means, local_ranks = zip(*group.call("run", look))
            far = nodes.index(other.node_id)
            stuck = group[far].submit("run", probes.hold_the_gil)
            while "hold_the_gil" not in group[far].stacks():
                time.sleep(0.1)
            cluster.remove_node(other)
            error = stuck.exception()
            cluster.add_node(num_cpus=1)
            again = [mean for _, mean, _ in group.call("run", look)]
        facts = len(set(nodes)), means, local_ranks, type(error).__name__, error.rank == far
        print("RESULT", json.dumps([*facts, again]))
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_two_nodes_and_the_loss_of_one(isolated):
    output = run_command(isolated + python(TWO_NODES), timeout=280).stdout
    result = json.loads(output.partition("RESULT")[2].splitlines()[0])
    assert result == [2, [5, 5], [0, 0], "WorkerDiedError", True, [5, 5]]


def test_only_the_holder_of_the_token_becomes_a_ranks_owner():
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        for token in (b"wrong", b"right"):
            client = stack.enter_context(socket.create_connection(listener.getsockname()))
            client.sendall(token)
        with _accept_owner(listener, b"right") as owner:
            assert owner.getpeername() == client.getsockname()


def test_large_arguments_leave_the_object_store_and_the_engine_has_the_main_thread(ray):
    with safeproc.launch(Probe, runtime="ray") as engines:
        assert engines.call("run", signal.signal, signal.SIGUSR1, signal.SIG_IGN)
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts
        before = len(references())
        for _ in range(5):
            assert engines[0].call("echo", torch.ones(1 << 20)).sum() == 1 << 20
        wait_until(lambda: len(references()) <= before)


def test_a_nodes_ranks_are_neighbours():
    assert _placement.by_node([*"babca"]) == [0, 2, 1, 4, 3]
