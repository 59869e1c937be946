"""Broadcast at its edges: in place, many ranks, many tensors, large sizes, memory and idleness."""

import argparse
import concurrent.futures
import ctypes
import functools
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from payloads import MIB, PAYLOADS, bf16, is_large, ping_pong, read_every_page, with_torch
from report import duration, faster, in_turns, table, within

import safeproc
from safeproc.broadcast import (
    _channel,
    _gloo,
    _shm,
    all_gather_object,
    broadcast_into,
    broadcast_object,
)

WAYS = {
    "safeproc": broadcast_object,
    "safeproc, gloo alone": functools.partial(broadcast_object, transport="group"),
    "torch": with_torch,
}


def over_ranks(value, op=dist.ReduceOp.MAX):
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64), op)
    return total.item()


def slowest_rank(action, repeats=3, warm_up=1):
    """The median time until all ranks have finished `action`."""
    times = []
    for _ in range(warm_up + repeats):
        dist.barrier()
        start = time.perf_counter()
        action()
        times.append(over_ranks(time.perf_counter() - start))
    return statistics.median(times[warm_up:])


def send_and_use(way, payload, times=1, use=read_every_page):
    for _ in range(times):
        received = way(None if dist.get_rank() else payload, 0)
        if dist.get_rank() and is_large(received):
            use(received)
        del received


def in_place():
    weights, flat = PAYLOADS["weights"](), bf16(256 * MIB)
    actions = {
        "broadcast_into": lambda: broadcast_into(weights),
        "broadcast_into, gloo alone": lambda: broadcast_into(weights, transport="group"),
        "one dist.broadcast": lambda: dist.broadcast(flat, 0),
    }
    times = in_turns({name: functools.partial(slowest_rank, f) for name, f in actions.items()})
    shared, gloo, raw = times.values()
    row = [*map(duration, times.values()), within(gloo, raw, 1.2), f"{raw / shared:.1f}x faster"]
    return "Weights in place, 256 MiB", [*times, "gloo alone", "shared memory"], [row]


def many_ranks():
    rows, makers = [], PAYLOADS | {"60 kB of bytes": lambda: {"bytes": bytes(60_000)}}
    counts = {
        "control": 30,
        "batch": 10,
        "60 kB of bytes": 10,
        "1 MiB": 5,
        "16 MiB": 1,
        "weights": 1,
    }
    for name, calls in counts.items():
        payload = makers[name]() if dist.get_rank() == 0 else None
        repeats, rounds = (1, 1) if name == "weights" else (2, 5)
        actions = {w: functools.partial(send_and_use, f, payload, calls) for w, f in WAYS.items()}
        times = in_turns(
            {w: functools.partial(slowest_rank, f, repeats) for w, f in actions.items()},
            rounds=rounds,
        )
        ours, gloo, torchs = (seconds / calls for seconds in times.values())
        rows.append([name, *map(duration, (ours, gloo, torchs)), faster(gloo, torchs, 1)])
    title = f"{dist.get_world_size()} ranks on {len(os.sched_getaffinity(0))} cores"
    return title, ["payload", *WAYS, "gloo alone, than torch"], rows


def cost_of_a_call():
    """Counts every message of ours: a semaphore's post, or a send through gloo."""
    sent, rows, me = [], [], psutil.Process()
    start, connect = _gloo.Endpoint._start, _shm.ShmConnection.__init__

    def counted_start(endpoint, operation, *args):
        sent.extend([1] * (operation == "send"))
        return start(endpoint, operation, *args)

    def counted_connect(connection, rank, post, *args):
        connect(connection, rank, lambda: sent.append(1) or post(), *args)

    _gloo.Endpoint._start, _shm.ShmConnection.__init__ = counted_start, counted_connect
    for route, per_host in (("one host", 64), ("8 hosts of 8", 8), ("gloo alone", 1)):
        _channel.host_key = lambda per_host=per_host: dist.get_rank() // per_host
        dist.barrier(group := dist.new_group())
        threads, private = me.num_threads(), me.memory_info().rss - me.memory_info().shared
        broadcast_object(group=group)
        private = me.memory_info().rss - me.memory_info().shared - private
        cells = [over_ranks(me.num_threads() - threads), over_ranks(private) / MIB]
        cells.append(over_ranks(shared_bytes()) / MIB)
        for call in (
            functools.partial(broadcast_object, PAYLOADS["control"](), group=group),
            functools.partial(all_gather_object, PAYLOADS["control"](), group),
            functools.partial(broadcast_object, PAYLOADS["1 MiB"](), group=group),
        ):
            sent.clear()
            call()
            cells.append(over_ranks(len(sent), dist.ReduceOp.SUM))
        rows.append([route, *(f"{cell:.3g}" if cell < 100 else f"{cell:.0f}" for cell in cells)])
        dist.destroy_process_group(group)
    header = ["route", "most threads added", "most private MiB", "shared MiB on a host"]
    header += ["messages: control", "all-gather", "1 MiB"]
    return f"The cost of a call at {dist.get_world_size()} ranks", header, rows


def hard_payloads():
    def write_all(received):
        for tensor in received.values():
            tensor.zero_()

    small = {f"tensor{n}": torch.arange(16) for n in range(10_000)}
    rows = []
    for name, payload, use in [
        ("1 MiB, receiver writes to all", PAYLOADS["1 MiB"](), write_all),
        ("16 MiB, receiver writes to all", PAYLOADS["16 MiB"](), write_all),
        ("weights, receiver writes to all", PAYLOADS["weights"](), write_all),
        ("10,000 tensors of 128 bytes", small, None),
    ]:
        times = [ping_pong(way, payload, use, seconds=1) for way in list(WAYS.values())[:2]]
        once = functools.partial(send_and_use, with_torch, payload, use=use)
        times.append(slowest_rank(once, 9) if "MiB" in name else slowest_rank(once, 1, warm_up=0))
        rows.append([name, *map(duration, times), f"{times[2] / times[0]:.1f}x faster"])
    return "Hard payloads, two ranks", ["payload", *WAYS, "against torch"], rows


def host_memory():
    """Bytes of private and of shared memory that the machine's processes use."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(fields["AnonPages:"]) + int(fields["Shmem:"]))


def peak_growth(action):
    """The most that the host's memory grows while all ranks run `action`, sampled."""
    dist.barrier()
    done, samples = threading.Event(), [host_memory()]

    def sample():
        while not done.wait(0.005):
            samples.append(host_memory())

    dist.barrier()
    (sampler := threading.Thread(target=sample)).start()
    result = action()
    dist.barrier()
    samples.append(host_memory())
    dist.barrier()
    del result
    done.set()
    sampler.join()
    return max(samples) - samples[0]


def shared_bytes():
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(p.stat().st_blocks * 512 for p in files if "safeproc-broadcast" in os.readlink(p))


def with_bare_gloo(weights, src, count):
    """The least that torch can do: the shapes are known, and the receiver needs new tensors."""
    weights = weights or {n: torch.empty(2 * MIB, dtype=torch.bfloat16) for n in range(count)}
    for tensor in weights.values():
        dist.broadcast(tensor, src)
    return weights


def first_times(ways, payload):
    """In every order, since the cost of a virtual machine's new memory depends on what it freed."""
    times, names = {name: [] for name in ways}, list(ways)
    for turn in range(2 * len(ways)):
        order = names[turn % len(names) :] + names[: turn % len(names)]
        for name in order if turn < len(ways) else reversed(order):
            safeproc.empty_pool()
            ctypes.CDLL(None).malloc_trim(0)
            time.sleep(2)
            times[name].append(slowest_rank(functools.partial(ways[name], payload, 0), 1, 0))
    return {name: statistics.median(each) for name, each in times.items()}


def scale():
    rows = []
    for count in (64, 640):
        size = count * 4 * MIB
        payload = None if dist.get_rank() else {f"layer{n}": bf16(4 * MIB) for n in range(count)}
        ways = {name: way for name, way in WAYS.items() if name != "torch"}
        ways["dist.broadcast for each tensor"] = functools.partial(with_bare_gloo, count=count)
        firsts = first_times(ways, payload)
        for name, way in ways.items():
            safeproc.empty_pool()
            ctypes.CDLL(None).malloc_trim(0)
            growth = peak_growth(functools.partial(way, payload, 0))
            later = slowest_rank(functools.partial(send_and_use, way, payload))
            ratio = "" if name == "safeproc" else faster(firsts["safeproc"], firsts[name], 1)
            cells = duration(firsts[name]), ratio, duration(later), f"{growth / size:.2f}"
            rows.append([f"{size // MIB} MiB", name, *cells])
    header = ["weights", "way", "first time", "safeproc is", "later", "peak copies on the host"]
    return "Size and memory, two ranks", header, rows


def first_call_and_waiting():
    def first_call(way):
        group = dist.new_group()
        dist.barrier(group)
        start = time.perf_counter()
        way(1, group=group)
        seconds = time.perf_counter() - start
        dist.barrier()
        dist.destroy_process_group(group)
        return over_ranks(seconds)

    rows = []
    for name, way in list(WAYS.items())[:2]:
        first = statistics.median(first_call(way) for _ in range(7))
        for _ in range(20):  # so that the receiver expects another step
            dist.get_rank() or time.sleep(0.005)
            way(1)
        share = idle_share(functools.partial(way, 1))
        rows.append(
            [name, duration(first), f"{share:.2%} (target 1%{', MISSED' * (share > 0.01)})"]
        )
    rows.append(["no call, gloo's own threads", "", f"{idle_share(int):.2%}"])
    return "Setting up, and waiting", ["way", "first call on a group", "a waiting rank's CPU"], rows


def idle_share(call):
    """Rank 1's share of a core from 1 s to 5 s into a wait for rank 0."""
    samples = []
    timers = [threading.Timer(at, lambda: samples.append(time.process_time())) for at in (1, 5)]
    for timer in timers:
        timer.start()
    if dist.get_rank() == 0:
        time.sleep(5.2)
    call()
    timers[1].join()
    return over_ranks(dist.get_rank() * (samples[1] - samples[0]) / 4)


PARTS = {
    "in-place": (in_place, 2),
    "4-ranks": (many_ranks, 4),
    "8-ranks": (many_ranks, 8),
    "16-ranks": (many_ranks, 16),
    "64-ranks": (cost_of_a_call, 64),
    "hard": (hard_payloads, 2),
    "scale": (scale, 2),
    "waiting": (first_call_and_waiting, 2),
}


def join(folder, rank, ranks):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)


def run(part, folder, rank):
    measure, ranks = PARTS[part]
    join(folder, rank, ranks)
    result = measure()
    dist.barrier()
    return result


def broadcast_until_a_death(way, folder, rank, moment):
    """`moment` holds the time of rank 0's death, and then how long rank 1 took to notice."""

    def die():
        moment.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    join(folder, rank, 2)
    way(payload := PAYLOADS["16 MiB"]())
    if rank == 0:
        threading.Timer(random.uniform(0.3, 0.6), die).start()
    try:
        while True:
            way(payload)
    except safeproc.BroadcastError:
        moment.value = time.monotonic() - moment.value


def death_to_error(way):
    context = safeproc.get_context("fork")
    moment = context.RawValue("d")
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(way, folder, rank, moment) for rank in range(2)]
        ranks = [context.Process(target=broadcast_until_a_death, args=a) for a in arguments]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return moment.value


def deaths():
    rows = []
    for name, way in list(WAYS.items())[:2]:
        worst = max(death_to_error(way) for _ in range(9))
        rows.append([name, f"{duration(worst)} (target 1 s{', MISSED' * (worst > 1)})"])
    return (
        "The source's death amid broadcasts of 16 MiB",
        ["way", "until the error, worst of 9"],
        rows,
    )


def main():
    parts = [*PARTS, "deaths"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for part in parser.parse_args().only:
        if part == "deaths":
            table(*deaths())
            continue
        ranks = PARTS[part][1]
        with (
            tempfile.TemporaryDirectory() as folder,
            concurrent.futures.ProcessPoolExecutor(ranks, safeproc.get_context("fork")) as pool,
        ):
            table(*next(pool.map(functools.partial(run, part, folder), range(ranks))))


if __name__ == "__main__":
    main()
