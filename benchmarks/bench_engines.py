"""Launches, calls and restarts beside multiprocessing, bare ZMQ and Ray."""

import contextlib
import logging
import multiprocessing
import os
import statistics
import tempfile
import time

import msgspec
import psutil
import torch
import zmq
from report import duration, faster, in_turns, median_seconds, table, within

import safeproc

from loopback_ray import local_ray


class Engine:
    def echo(self, value):
        return value

    def die(self):
        os._exit(1)


def bare_server(address):
    socket = zmq.Context().socket(zmq.REP)
    socket.bind(address)
    decode, encode = msgspec.msgpack.Decoder().decode, msgspec.msgpack.Encoder().encode
    engine = Engine()
    while True:
        method, args = decode(socket.recv())
        socket.send(encode(getattr(engine, method)(*args)))


def say_ready(pipe):
    pipe.send(torch.__version__)


def spawn_to_ready():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    start = time.perf_counter()
    process = context.Process(target=say_ready, args=(theirs,))
    process.start()
    ours.recv()
    seconds = time.perf_counter() - start
    process.join()
    return seconds


def launch_to_ready():
    times = []
    for _ in range(5):
        start = time.perf_counter()
        with safeproc.launch(Engine, start_method="template"):
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def restart():
    """From the call that kills a rank to the next call's result."""
    times = []
    with safeproc.launch(Engine, world_size=2, max_restarts=3) as engines:
        for _ in range(3):
            start = time.perf_counter()
            with contextlib.suppress(safeproc.WorkerDiedError):
                engines[1].call("die")
            engines.call("echo", 1)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def death_to_error():
    times = []
    for _ in range(9):
        with safeproc.launch(Engine, world_size=2) as engines:
            start = time.perf_counter()
            try:
                engines[1].call("die")
            except safeproc.WorkerDiedError:
                times.append(time.perf_counter() - start)
    return max(times)


def idle_share():
    """Of one core, for the owner and all its descendants together."""
    with safeproc.launch(Engine, start_method="template"):
        time.sleep(2)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(5)
        return (sum(sum(process.cpu_times()[:2]) for process in family) - before) / 5


def small_calls():
    with tempfile.TemporaryDirectory() as folder, safeproc.launch(Engine) as engines:
        server = safeproc.get_context().Process(target=bare_server, args=(f"ipc://{folder}/s",))
        server.start()
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.connect(f"ipc://{folder}/s")
            decode, encode = msgspec.msgpack.Decoder().decode, msgspec.msgpack.Encoder().encode
            engine = engines[0]

            def bare():
                socket.send(encode(("echo", (1,))))
                return decode(socket.recv())

            ways = {
                "ours": lambda: median_seconds(lambda: engine.call("echo", 1), seconds=0.2),
                "peer": lambda: median_seconds(bare, seconds=0.2),
            }
            times = in_turns(ways, rounds=15)
        server.kill()
        return times


def large_echoes():
    tensor = torch.ones(4 << 20)
    with safeproc.launch(Engine) as engines, local_ray(num_cpus=2) as ray:
        actor = ray.remote(Engine).remote()
        return in_turns(
            {
                "ours": lambda: median_seconds(lambda: engines[0].call("echo", tensor)),
                "peer": lambda: median_seconds(lambda: ray.get(actor.echo.remote(tensor))),
            },
            rounds=3,
        )


def main():
    logging.getLogger("safeproc").setLevel(logging.ERROR)
    starts = in_turns(
        {"spawn": spawn_to_ready, "launch": launch_to_ready, "restart": restart}, rounds=3
    )
    idle, small, large = idle_share(), small_calls(), large_echoes()
    cases = [
        ("launch to ready, template warm", starts["launch"], "spawn", starts["spawn"], faster, 30),
        ("restart of two ranks", starts["restart"], "one spawn", starts["spawn"], faster, 5),
        ("small call", small["ours"], "bare ZMQ with msgspec", small["peer"], within, 1.3),
        ("echo of a 16 MiB tensor", large["ours"], "Ray", large["peer"], faster, 15),
    ]
    rows = [
        [what, duration(ours), f"{peer}, {duration(theirs)}", ratio(ours, theirs, target)]
        for what, ours, peer, theirs, ratio, target in cases
    ]
    death = death_to_error()
    target = f"(target 1 s{', MISSED' * (death > 1)})"
    rows.append(["a rank's death to the call's error, worst of 9", duration(death), "", target])
    rows.append(["idle engine and owner", f"{idle:.1%} of a core", "", "(target 1%)"])
    table("Engines", ["what", "safeproc", "peer", "ratio"], rows)


if __name__ == "__main__":
    main()
