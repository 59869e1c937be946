"""A long, seeded run that fails on a hang, a wrong byte, a survivor or a leak."""

import argparse
import collections
import concurrent.futures
import contextlib
import ctypes
import faulthandler
import functools
import gc
import logging
import random
import signal
import threading
import time
import zlib

import numpy as np
import psutil
import torch
import torch.distributed as dist
from memory_model import run_mix

import safeproc
from safeproc import broadcast
from safeproc.process import _template

from harness import is_gone, wait_until
from leaks import holdings, leaked_since, warm_up
from probes import Probe, strike

HANG_SECONDS = 120
GROWTH_LIMIT = 16 << 20  # between the first fifth of a part and its end


def step_begins():
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)


def footprint(pid=None):
    """Descriptors, threads, and private bytes."""
    gc.collect()
    safeproc.empty_pool()
    wait_until(lambda: "safeproc-pool" not in [thread.name for thread in threading.enumerate()])
    ctypes.CDLL(None).malloc_trim(0)  # what malloc keeps for its threads is no leak
    me = psutil.Process(pid)
    memory = me.memory_info()
    return me.num_fds(), me.num_threads(), memory.rss - memory.shared


def assert_flat(who, early, late, limit=GROWTH_LIMIT):
    print(
        f"  {who}: descriptors {early[0]} -> {late[0]}, threads {early[1]} -> {late[1]}, ", end=""
    )
    print(f"private memory {early[2] >> 20} -> {late[2] >> 20} MiB")
    assert late[0] <= early[0] and late[2] - early[2] < limit
    assert late[1] <= early[1] + 1  # a fork ends OpenMP's thread, and later work starts it


def repeat(count, step):
    """Nothing may be left after any step."""
    [template] = _template.plain_template._running
    before, lasting = holdings(), {"owner": None, "template": template.pid}
    for number in range(count):
        step_begins()
        what = step()
        assert not (leaked := leaked_since(before)), (number, what, leaked)
        if number == count // 5:
            early = {who: footprint(pid) for who, pid in lasting.items()}
    for who, pid in lasting.items():
        assert_flat(who, early[who], footprint(pid))


def cycles(chance, count):
    def cycle():
        method, ranks = chance.choice(["fork", "template"]), chance.randint(1, 3)
        sent = torch.arange(chance.choice([4, 100_000]))
        with safeproc.launch(Probe, world_size=ranks, start_method=method) as engines:
            assert all(torch.equal(each, sent) for each in engines.call("echo", sent))
        assert all(map(is_gone, engines.pids))
        return method, ranks

    repeat(count, cycle)


NOISE = np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)
SIZES = {0: 600, 64: 300, 20_000: 94, 300_000: 5, 3_000_000: 1}  # with their weights


def bytes_for(step, size):
    start = step * 4099 % (len(NOISE) - size)
    return NOISE[start : start + size]


def payload(step, size):
    if not size:
        return step, None
    data = bytes_for(step, size)
    return step, torch.from_numpy(data).view(torch.float8_e4m3fn) if step % 2 else data


def check(received, step, size):
    assert received[0] == step, f"step {step} got the message of step {received[0]}"
    if size:
        data = received[1].view(torch.uint8).numpy() if step % 2 else received[1]
        assert zlib.crc32(data) == zlib.crc32(bytes_for(step, size)), f"wrong bytes in step {step}"
        return data
    return None


def mixed_collectives(seed, first, count):
    """In every rank. Some results are held and checked again, and some are overwritten."""
    me, chance, held = safeproc.current_worker(), random.Random(f"{seed} {first}"), []
    for step, size in enumerate(chance.choices([*SIZES], SIZES.values(), k=count), first):
        source, luck = chance.randrange(me.world_size), chance.random()
        transport = "group" if chance.random() < 0.005 else "auto"
        mine = payload(step, size) if me.rank == source else None
        received = broadcast.broadcast_object(mine, source, transport=transport)
        data = check(received, step, size)
        if luck < 0.002:
            for rank, theirs in enumerate(broadcast.all_gather_object(payload(me.rank, size))):
                check(theirs, rank, size)
        elif luck < 0.1 and me.rank != source and size:
            data.fill(0)
        elif luck < 0.2 and size:
            held = [*held[-20:], (received, step, size)]
            check(*held[0])


def broadcasts(chance, count):
    before, seed, chunk = holdings(), chance.random(), max(min(count // 10, 10_000), 1)
    with safeproc.launch(Probe, world_size=4, start_method="fork") as engines:
        for first in range(0, count, chunk):
            step_begins()
            engines.call("run", mixed_collectives, seed, first, chunk)
            if first <= count // 5:
                early = engines.call("run", footprint)
        for rank, late in enumerate(engines.call("run", footprint)):
            assert_flat(f"rank {rank}", early[rank], late)
    assert not leaked_since(before)


def mix_in_new_groups(seed, steps):
    groups = [dist.new_group(), dist.new_group()]
    run_mix(seed, steps, groups)
    for group in groups:
        dist.destroy_process_group(group)


def results(chance, count):
    """Four threads of each rank receive, hold, write, drop and fork, while system calls fail."""
    before, chunk = holdings(), min(count, 500)
    with safeproc.launch(Probe, world_size=3, start_method="fork") as engines:
        for first in range(0, count, chunk):
            step_begins()
            engines.call("run", mix_in_new_groups, chance.random(), chunk)
            if first <= count // 5:
                early = engines.call("run", footprint)
        for rank, late in enumerate(engines.call("run", footprint)):
            # The heaps of four threads swing by some 20 MiB, though what is in use stays level.
            assert_flat(f"rank {rank}", early[rank], late, 4 * GROWTH_LIMIT)
    assert not leaked_since(before)


def work_for_ever(phase, method, begin, timeout):
    """`begin` starts the countdown to the fault."""
    setup = (time.sleep, 600) if phase == "start-up" else ()
    if setup:
        begin()
    options = {"start_method": method, "start_timeout": timeout if setup else None}
    with safeproc.launch(Probe, setup, world_size=2, **options) as engines:
        try:
            limited, sent = engines.options(timeout=timeout), torch.arange(50_000)
            begin()
            if phase == "stream":
                for number, items in enumerate(limited.stream("count")):
                    assert items == [number, number]
            while True:
                arguments = ("echo", sent.add_(1))
                if phase == "broadcast":
                    arguments = ("run", broadcast.broadcast_object, sent)
                assert all(torch.equal(each, sent) for each in limited.call(*arguments))
        finally:
            with contextlib.suppress(safeproc.SafeprocError):
                engines.close(0)


def ranks_under(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * process.name().startswith("safeproc-rank")
    return found


def kill_an_owner(phase, method, delay):
    context = safeproc.get_context("fork")
    ours, theirs = context.Pipe()
    begin = functools.partial(theirs.send, "")
    owner = context.Process(target=work_for_ever, args=(phase, method, begin, None))
    with ours, theirs:
        owner.start()
        ours.recv()
        time.sleep(delay)
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in family), 2)
        owner.join()
        owner.close()


def faults(chance, count):
    outcomes = {
        "kill": (signal.SIGKILL, safeproc.WorkerDiedError),
        "stop": (signal.SIGSTOP, safeproc.DeadlineError),
        "interrupt": (signal.SIGINT, KeyboardInterrupt),
    }
    seen = collections.Counter()

    def fault():
        kind = chance.choice([*outcomes, "kill the owner"])
        phase = chance.choice(["start-up", "call", "stream", "broadcast"])
        method, delay = chance.choice(["fork", "template"]), chance.uniform(0, 0.06)
        if kind == "kill the owner":
            seen[kind] += 1
            kill_an_owner(phase, method, delay)
            return kind, phase, method
        (number, expected), pick, over = outcomes[kind], chance.randrange(2), threading.Event()

        def send_signal():
            if kind == "interrupt":
                signal.pthread_kill(threading.main_thread().ident, number)
            elif ranks := wait_until(lambda: over.is_set() or ranks_under(None), 60):
                with contextlib.suppress(psutil.Error):
                    if not over.is_set():
                        ranks[pick % len(ranks)].send_signal(number)
                        struck.append(ranks[pick % len(ranks)].pid)

        timer, struck, text = threading.Timer(delay, send_signal), [], ""
        try:
            work_for_ever(phase, method, timer.start, 0.4 if kind == "stop" else None)
        except expected as error:
            text = str(error)
        over.set()
        timer.join()
        # On a busy machine a deadline can pass before the stop, and then that is no fault.
        seen[kind] += kind == "interrupt" or any(f"(pid {pid})" in text for pid in struck)
        assert kind != "kill" or f"(pid {struck[0]})" in text, text
        return kind, phase, method

    repeat(count, fault)
    print(f"  faults that struck and were named: {dict(seen)}")
    assert seen.total() >= 0.9 * count


def restarts(chance, count):
    """Threads call and stream throughout. Each gets the right value or a WorkerDiedError."""

    def call(sent):
        assert all(torch.equal(each, sent) for each in engines.call("echo", sent))

    def stream():
        assert list(engines.stream("count", 20)) == [[number] * 2 for number in range(20)]

    def keep_at(work):
        while not over.is_set():
            with contextlib.suppress(safeproc.WorkerDiedError):
                work()

    before, over = holdings(), threading.Event()
    works = [stream, *(functools.partial(call, torch.arange(size)) for size in (4, 50_000))]
    with safeproc.launch(Probe, world_size=2, max_restarts=count) as engines:
        for number in range(count):
            step_begins()
            over.clear()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                busy = [pool.submit(keep_at, work) for work in works]
                try:
                    old_pids = engines.pids
                    time.sleep(chance.uniform(0, 0.03))
                    if chance.random() < 0.5:
                        engines.restart()
                    else:
                        with contextlib.suppress(safeproc.WorkerDiedError):
                            engines[chance.randrange(2)].call("run", strike, "SIGKILL")
                    stream()  # what begins after the fault must not feel it
                finally:
                    over.set()
            assert [each.exception() for each in busy] == [None] * len(works)
            assert all(map(is_gone, old_pids))
            if number == count // 5:
                early = footprint()
        assert_flat("owner", early, footprint())
    assert not leaked_since(before)


PARTS = {
    "cycles": (cycles, 1000),
    "broadcasts": (broadcasts, 1_000_000),
    "results": (results, 20_000),
    "faults": (faults, 500),
    "restarts": (restarts, 300),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="a factor for the counts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    logging.getLogger("safeproc").setLevel(logging.ERROR)
    warm_up()
    for name in options.only:
        part, count = PARTS[name]
        count, start = max(round(count * options.scale), 1), time.monotonic()
        print(f"{count:,} {name}", flush=True)
        part(random.Random(f"{options.seed} {name}"), count)
        print(f"  passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
