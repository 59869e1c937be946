"""Launches, calls and restarts beside multiprocessing, vLLM's queues, bare ZMQ and Ray."""

import asyncio
import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import signal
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

STEP_SECONDS, STREAMS, TOKENS = 0.005, 64, 200


class Engine:
    def echo(self, value):
        return value

    def die(self):
        os._exit(1)


class Generator:
    @safeproc.batched
    def generate(self, requests):
        time.sleep(STEP_SECONDS)
        for request in requests:
            request.state = (request.state or 0) + 1
            request.send(request.state)
            if request.state == request.args[0]:
                request.finish()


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


def paced(call):
    """The median time of a call, with a pause of one step before each."""
    times = []
    for _ in range(150):
        time.sleep(STEP_SECONDS)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def vllm_queue_class():
    """Imported late, or each spawn of this script would pay for it."""
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    return MessageQueue


def vllm_worker(handle, rank, pipe):
    """The loop of vLLM's WorkerProc, without its watchdog."""
    MessageQueue = vllm_queue_class()
    calls, replies, engine = (
        MessageQueue.create_from_handle(handle, rank),
        MessageQueue(1, 1),
        Engine(),
    )
    pipe.send(replies.export_handle())
    calls.wait_until_ready()
    replies.wait_until_ready()
    while message := calls.dequeue(indefinite=True):
        method, args, kwargs, output_rank = message
        output = getattr(engine, method)(*args, **kwargs)
        if output_rank == rank:
            replies.enqueue((1, output))


def vllm_paced_call():
    """As MultiprocExecutor.collective_rpc does it."""
    MessageQueue = vllm_queue_class()

    def call():
        calls.enqueue(("echo", (1,), {}, 0))
        future = concurrent.futures.Future()
        future.set_result(replies[0].dequeue()[1])
        return future.result()

    context, calls, workers, replies = safeproc.get_context("template"), MessageQueue(2, 2), [], []
    for rank in range(2):
        ours, theirs = context.Pipe()
        workers.append(
            context.Process(target=vllm_worker, args=(calls.export_handle(), rank, theirs))
        )
        workers[rank].start()
        replies.append(MessageQueue.create_from_handle(ours.recv(), 0))
    for each in (calls, *replies):
        each.wait_until_ready()
    try:
        while True:
            seconds = paced(call)
            time.sleep(1.5)  # its workers spin for a second, which would slow the next measurement
            yield seconds
    finally:
        calls.enqueue(None)
        for worker in workers:
            worker.join()


def paced_calls():
    with (
        contextlib.closing(vllm_paced_call()) as peer,
        safeproc.launch(Engine, world_size=2) as engines,
    ):
        one = engines.options(reply=0)
        ways = {"peer": lambda: next(peer), "ours": lambda: paced(lambda: one.call("echo", 1))}
        return in_turns(ways, rounds=9)


def bare_loop():
    start = time.perf_counter()
    for _ in range(TOKENS):
        time.sleep(STEP_SECONDS)
    return time.perf_counter() - start


def many_streams():
    async def read():
        return [token async for token in engines.options(reply=0).astream("generate", TOKENS)]

    async def read_all():
        start = time.perf_counter()
        streams = await asyncio.gather(*(read() for _ in range(STREAMS)))
        assert sum(map(len, streams)) == STREAMS * TOKENS
        return time.perf_counter() - start

    with safeproc.launch(Generator, world_size=2) as engines:
        return in_turns({"ours": lambda: asyncio.run(read_all()), "peer": bare_loop})


def queued_calls(count):
    """The owner's CPU time for each call, from its submit behind a busy rank to its result."""
    with safeproc.launch(Engine) as engines:
        os.kill(engines.pids[0], signal.SIGSTOP)
        start = time.process_time()
        futures = [engines.submit("echo", 1) for _ in range(count)]
        os.kill(engines.pids[0], signal.SIGCONT)
        futures[-1].result()
        return (time.process_time() - start) / count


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
    calls, streams = paced_calls(), many_streams()
    few, many = queued_calls(1000), queued_calls(100_000)
    cases = [
        ("call to 2 ranks, 5 ms apart", calls["ours"], "vLLM", calls["peer"], faster, 1.2),
        ("64 streams of 200 items", streams["ours"], "bare loop", streams["peer"], faster, 0.9),
        ("each of 100,000 queued calls", many, "each of 1,000", few, within, 2),
        ("launch to ready, template warm", starts["launch"], "spawn", starts["spawn"], faster, 40),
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
