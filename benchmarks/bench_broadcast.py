"""broadcast_object beside vLLM, mpi4py, torch and a plain copy. Run with `mpiexec -n 2`."""

import argparse
import functools
import os
import statistics
import tempfile
import time

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
from mpi4py import MPI
from payloads import PAYLOADS, Paced, compute, is_large, paced, ping_pong, with_torch
from report import duration, faster, in_turns, median_seconds, table, within
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from safeproc.broadcast import auto_transport, broadcast_object

WORLD = MPI.COMM_WORLD
OURS, GLOO = "safeproc", "safeproc, gloo alone"
PACED_TARGETS = {"control": 1.5, "batch": 2.5, "1 MiB": 2, "16 MiB": 1, "weights": 3}
TIGHT_TARGETS = {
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
    names = list(next(iter(results.values())))
    for axis, (payload, times) in zip(axes, results.items(), strict=True):
        values = [times.get(name, 0) for name in names]
        colors = ["#1b6ca8" if name.startswith(OURS) else "#aaaaaa" for name in names]
        bars = axis.barh(names, values, color=colors, log=True)
        axis.bar_label(bars, [duration(v) if v else "" for v in values], padding=3, fontsize=8)
        axis.set(title=payload, xlim=(min(times.values()) / 2, max(values) * 12), xticks=[])
        axis.minorticks_off()
    axes[0].invert_yaxis()
    figure.supxlabel(
        "one broadcast at the pace of real work, log scale; shorter is better", fontsize=9
    )
    figure.savefig(path, dpi=90)


def steps(ways, payload, rounds=7):
    """Each way has a run of steps to itself, as in an engine, and the runs take turns."""
    runs = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            runs[name] += paced({name: way}, payload, lambda: compute(0.005), 40, 10).values()
    return {
        name: Paced(*map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()
    }


def updates(ways, payload, seconds):
    pause = functools.partial(time.sleep, seconds / len(ways))
    return paced(ways, payload, pause, count=7 if seconds < 10 else 3, skip=1)


def at_real_pace(ways, options):
    results, targets = {}, {}
    for name in options.only:
        payload = PAYLOADS[name]()
        if name != "weights":
            results[name], targets[name] = steps(ways, payload), PACED_TARGETS[name]
        for seconds in options.updates if name == "weights" else ():
            # The slow peers would stretch a short interval.
            quick = {way: ways[way] for way in ways if seconds > 10 or way in (OURS, "vLLM", GLOO)}
            row = f"weights every {seconds:g} s"
            results[row], targets[row] = updates(quick, payload, seconds), PACED_TARGETS[name]
    if WORLD.rank:
        return
    times = {row: {way: each.seconds for way, each in by.items()} for row, by in results.items()}
    time_table("Broadcast at real pace, two ranks", list(ways), times)
    rows = [
        [
            row,
            faster(by[OURS].seconds, by["vLLM"].seconds, targets[row]),
            *(duration(by[way].source_cpu) for way in (OURS, "vLLM")),
            *(f"{by[way].receiver_cpu:.1%}" for way in (OURS, "vLLM")),
        ]
        for row, by in results.items()
    ]
    header = ["payload", "than vLLM", "source's CPU", "vLLM's", "receiver's core", "vLLM's"]
    table("Ratios and CPU at real pace", header, rows)
    if options.plot:
        plot({row: by for row, by in times.items() if len(by) == len(ways)}, options.plot)


def in_a_tight_loop(ways, options):
    results = {}
    for name in options.only:
        payload = PAYLOADS[name]()
        measurements = {way: functools.partial(ping_pong, f, payload) for way, f in ways.items()}
        if is_large(payload):
            measurements["one copy"] = functools.partial(one_copy, payload)
        results[name] = in_turns(measurements, rounds=3 if name == "weights" else 5)
    if WORLD.rank:
        return
    time_table("Broadcast in a tight loop, two ranks", [*ways, "one copy"], results)
    rows = [
        [name, ours, peer, faster(times[ours], times[peer], target)]
        for name, times in results.items()
        for ours, peer, target in TIGHT_TARGETS[name]
    ]
    if times := results.get("weights"):
        rows.append(["weights", OURS, "one copy", within(times[OURS], times["one copy"], 1.5)])
    table("Ratios in a tight loop", ["payload", "of", "against", "ratio"], rows)


def time_table(title, columns, results):
    rows = [
        [name, *(duration(times[c]) if c in times else "" for c in columns)]
        for name, times in results.items()
    ]
    table(title, ["payload", *columns], rows)


def main():
    paces = {"real": at_real_pace, "tight": in_a_tight_loop}
    parser = argparse.ArgumentParser()
    parser.add_argument("--plot", help="write a chart to this file")
    parser.add_argument("--only", nargs="+", choices=PAYLOADS, default=list(PAYLOADS))
    parser.add_argument("--pace", nargs="+", choices=paces, default=list(paces))
    parser.add_argument("--updates", nargs="*", type=float, default=[4, 60], help="their intervals")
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
    for pace in options.pace:
        paces[pace](ways, options)
    dist.barrier()


if __name__ == "__main__":
    main()
