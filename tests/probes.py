"""Engines for the tests. Child processes can import this module, unlike the tests themselves."""

import asyncio
import collections
import contextlib
import ctypes
import itertools
import os
import pathlib
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist

import safeproc


def spin_in_python():
    while True:
        pass


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(3600)


def raise_error():
    raise ZeroDivisionError("on purpose")


FAULTS = {
    "exception": raise_error,
    "sys.exit": lambda: sys.exit(3),
    "os._exit": lambda: os._exit(4),
    "segfault": lambda: ctypes.string_at(0),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "loop": spin_in_python,
    "GIL": hold_the_gil,
}


def strike(fault, marker=None):
    """Cause the fault, after writing this process's id to the file `marker`."""
    if marker:
        pathlib.Path(f"{marker}.new").write_text(str(os.getpid()))
        os.rename(f"{marker}.new", marker)
    FAULTS[fault]()


class NeedsKeywords(Exception):
    def __init__(self, path, *, status):
        super().__init__(f"{path} gave {status}")
        self.status = status

    @classmethod
    def throw(cls):
        raise cls("/page", status=404)


class StrikesWhenEncoded:
    def __init__(self, *fault):
        self.fault = fault

    def __reduce__(self):
        strike(*self.fault)


class SlowToDecode:
    begun = threading.Event()

    def __reduce__(self):
        return self.decode, ()

    @classmethod
    def decode(cls):
        cls.begun.set()
        time.sleep(0.3)
        return "decoded"


class DecodesWhenReleased(SlowToDecode):
    released = threading.Event()

    @classmethod
    def decode(cls):
        cls.begun.set()
        return cls.released.wait(100) and "decoded"


class Faulty:
    def __init__(self, phase, *fault):
        self.phase, self.fault = phase, fault
        self.reach("constructor")

    def reach(self, phase):
        if phase == self.phase:
            strike(*self.fault)

    def work(self):
        self.reach("call")
        return StrikesWhenEncoded(*self.fault) if self.phase == "encoding" else "done"

    def items(self):
        yield 1
        self.reach("stream")

    def close(self):
        self.reach("close")


class Probe:
    def __init__(self, setup=None, *args):
        self.rank = safeproc.current_worker().rank
        self.log = []
        if setup:
            setup(*args)

    def echo(self, value=None):
        return value

    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def run_on_self(self, function, *args):
        return function(self, *args)

    def on_rank(self, functions):
        return functions[self.rank]()

    def note(self, entry):
        self.log.append(entry)
        return entry

    def take_log(self):
        log, self.log = self.log, []
        return log

    def count(self, stop=None, make=int):
        try:
            for number in itertools.islice(itertools.count(), stop):
                self.log.append(number)
                yield make(number)
        finally:
            self.log.append("closed")

    def count_to(self, stop):
        return range(stop)

    def count_to_rank(self):
        return range(self.rank + 1)

    def in_step(self, stop):
        for number in range(stop):
            dist.barrier()
            yield number

    async def later(self, value):
        await asyncio.sleep(0)
        return value

    async def count_later(self):
        try:
            for number in itertools.count():
                yield await self.later(number)
        finally:
            self.log.append("closed")


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def start_children():
    """One in this process group, one in a session of its own, and one that has lost its parent."""
    deaf = ["sh", "-c", "trap '' TERM; exec sleep 600"]
    near = os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    far = os.posix_spawnp("sh", deaf, os.environ, setsid=True)
    orphan = subprocess.check_output(["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"])
    return [near, far, int(orphan)]


class Batcher(Probe):
    """Each request is `(count, action=None)`: it sends 0, 1, ... and finishes with its count."""

    steps = 0

    @safeproc.batched
    def generate(self, requests):
        self.steps += 1
        self.log.append([request.id for request in requests])
        for request in requests:
            number = request.state = 0 if request.state is None else request.state + 1
            if request.cancelled:
                self.log.append(("cancelled", request.id))
            elif action := request.kwargs.get("action"):
                action(request, number, self.rank)
            elif number < request.args[0]:
                request.send(number)
            else:
                request.finish(number)

    @safeproc.batched
    def reduce(self, requests):
        """Hangs or aborts unless the ranks have the same requests in each step."""
        ids = torch.tensor([request.id for request in requests])
        dist.all_reduce(total := ids.clone())
        assert torch.equal(total, ids * dist.get_world_size())
        self.generate(requests)

    def step_number(self):
        return self.steps


class Overlapper(Probe):
    """As an async engine: it starts a task of its own, and its methods wait for events."""

    def __init__(self):
        super().__init__()
        self.events = collections.defaultdict(asyncio.Event)
        self.running = self.most_running = self.ticks = 0
        self.ticker = asyncio.create_task(self.tick())

    async def tick(self):
        while True:
            self.ticks += 1
            await asyncio.sleep(0.01)

    async def wait(self, name):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.events[name].wait()
        finally:
            self.running -= 1
        return name

    async def items(self, name):
        try:
            yield "first"
            yield await self.wait(name)
        finally:
            self.log.append("closed")

    def release(self, name):
        self.events[name].set()

    def get(self, name):
        return getattr(self, name)

    async def close(self):
        self.ticker.cancel()


@contextlib.contextmanager
def two_ray_nodes():
    """A cluster with one CPU on each, and its second node. It needs `loopback_environment`."""
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # That server would report usage, although it is switched off.
    Node.start_api_server = lambda node, **_: vars(node).update(_webui_url=None)
    head = {"num_cpus": 1, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        other = cluster.add_node(num_cpus=1)
        ray.init(address=cluster.address)
        yield cluster, other
    finally:
        ray.shutdown()
        cluster.shutdown()
