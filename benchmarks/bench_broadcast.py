"""broadcast_object beside vLLM, mpi4py, torch and a plain copy. Run with `mpiexec -n 2`."""

import argparse
import functools
import os
import tempfile

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
from mpi4py import MPI
from payloads import PAYLOADS, is_large, ping_pong, with_torch
from report import duration, faster, in_turns, median_seconds, table, within
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from safeproc.broadcast import auto_transport, broadcast_object

WORLD = MPI.COMM_WORLD
OURS, GLOO = "safeproc", "safeproc, gloo alone"
TARGETS = {
    "control": [(OURS, "vLLM", 3), (OURS, "mpi4py", 1), (OURS, "torch", 20), (GLOO, "torch", 2)],
    "batch": [(OURS, "vLLM", 2), (OURS, "torch", 10), (GLOO, "torch", 5)],
    "1 MiB": [(OURS, "vLLM", 1.3), (OURS, "torch", 7), (GLOO, "torch", 2.5)],
    "16 MiB": [(OURS, "vLLM, arena", 1), (GLOO, "torch", 4)],
    "weights": [(OURS, "vLLM", 2.5), (OURS, "torch", 12), (GLOO, "torch", 6)],
}


def vllm_broadcast(arena):
    """A queue has one writer, so a ping-pong needs two. They have vLLM's default sizes."""
    queues = []
    for writer in (0, 1):
        ours = WORLD.rank == writer and MessageQueue(1, 1, enable_shm_tensor_arena=arena)
        handle = WORLD.bcast(ours and ours.export_handle(), writer)
        queues.append(ours or MessageQueue.create_from_handle(handle, 0))
        queues[-1].wait_until_ready()
    return lambda obj, src: queues[src].broadcast_object(obj)


def one_copy(payload):
    """Into memory that is there already, while the other rank sleeps."""
    pairs = [(torch.zeros_like(tensor), tensor) for tensor in payload.values()]
    dist.barrier()
    seconds = WORLD.rank or median_seconds(lambda: [a.copy_(b) for a, b in pairs], seconds=0.2)
    dist.barrier()
    return seconds


def plot(results, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(results), figsize=(12, 2.8), sharey=True, layout="tight")
    names = list(results["weights"])
    for axis, (payload, times) in zip(axes, results.items(), strict=True):
        values = [times.get(name, 0) for name in names]
        colors = ["#1b6ca8" if name.startswith(OURS) else "#aaaaaa" for name in names]
        bars = axis.barh(names, values, color=colors, log=True)
        axis.bar_label(bars, [duration(v) if v else "" for v in values], padding=3, fontsize=8)
        axis.set(title=payload, xlim=(min(times.values()) / 2, max(values) * 12), xticks=[])
        axis.minorticks_off()
    axes[0].invert_yaxis()
    figure.supxlabel("time for one broadcast, log scale; shorter is better", fontsize=9)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--plot", help="write a chart to this file")
    parser.add_argument("--only", nargs="+", choices=PAYLOADS, default=list(PAYLOADS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{WORLD.bcast(folder)}/store"
        dist.init_process_group("gloo", meeting, rank=WORLD.rank, world_size=2)
        assert auto_transport() == "shm"
    ways = {
        OURS: broadcast_object,
        "vLLM": vllm_broadcast(arena=False),
        "vLLM, arena": vllm_broadcast(arena=True),
        "mpi4py": WORLD.bcast,
        GLOO: functools.partial(broadcast_object, transport="group"),
        "torch": with_torch,
    }
    results = {}
    for name in options.only:
        payload = PAYLOADS[name]()
        measurements = {way: functools.partial(ping_pong, f, payload) for way, f in ways.items()}
        if is_large(payload):
            measurements["one copy"] = functools.partial(one_copy, payload)
        results[name] = in_turns(measurements, rounds=3 if name == "weights" else 5)
    if WORLD.rank == 0:
        columns = [*ways, "one copy"]
        rows = [
            [name, *(duration(times[c]) if c in times else "" for c in columns)]
            for name, times in results.items()
        ]
        table("Broadcast, two ranks", ["payload", *columns], rows)
        rows = [
            [name, ours, peer, faster(times[ours], times[peer], target)]
            for name, times in results.items()
            for ours, peer, target in TARGETS[name]
        ]
        if times := results.get("weights"):
            rows.append(["weights", OURS, "one copy", within(times[OURS], times["one copy"], 1.5)])
        table("Broadcast ratios", ["payload", "of", "against", "ratio"], rows)
        if options.plot:
            plot(results, options.plot)
    dist.barrier()


if __name__ == "__main__":
    main()
