"""A random mix of what a program can do with its results, and what they should then hold.

The property test and the soak both run it, in every rank of a group.
"""

import contextlib
import ctypes
import errno
import gc
import mmap
import os
import random
import resource
import threading
from unittest import mock

import numpy as np
import torch
from hypothesis import HealthCheck, settings, stateful, strategies as st

import safeproc
from safeproc import broadcast
from safeproc.process._system import memory_file
from safeproc.shm import Arena, ArenaReader, Lease

NOISE = np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)
SIZES = (100, 40_000, 600_000, 600_000, 2_000_000)
ACTIONS = {
    "receive": 8,
    "write": 3,
    "drop": 5,
    "drop_in_a_cycle": 1,
    "collect": 0.2,
    "fork": 0.6,
    "let_a_fork_exit": 0.8,
    "lock_memory": 0.5,
    "empty_pool": 0.3,
    "receive_while_calls_fail": 2,
}
libc = ctypes.CDLL(None)


class Held:
    """A result, and a separate copy that gets the same writes."""

    def __init__(self, result, expected):
        self.bytes = result.numpy() if torch.is_tensor(result) else result
        self.expected = expected.copy()

    def is_intact(self):
        return np.array_equal(self.bytes, self.expected)


class Program:
    """One thread's part. `receive(chance)` gives a result and the bytes that it must hold."""

    def __init__(self, seed, receive):
        self.chance, self._receive = random.Random(seed), receive
        self.held, self.forks, self.log = [], [], []

    def run(self, steps):
        try:
            for name in self.chance.choices([*ACTIONS], ACTIONS.values(), k=steps):
                self.log.append(name)
                getattr(self, name)()
                assert self.is_intact(), f"a result changed after {self.log[-20:]}"
        finally:
            while self.forks:
                self.let_a_fork_exit()

    def is_intact(self):
        return all(each.is_intact() for each in self.held)

    def pick(self):
        """Draws alike on all ranks, whatever they hold, so that they stay in step."""
        luck = self.chance.random()
        return self.held[int(luck * len(self.held))] if self.held else None

    def receive(self):
        self.held = [*self.held[-7:], Held(*self._receive(self.chance))]

    def write(self):
        start, step = self.chance.randrange(100), self.chance.choice([1, 5000, 10**7])
        if held := self.pick():
            held.bytes[start::step] = held.expected[start::step] = start

    def drop(self):
        if held := self.pick():
            self.held.remove(held)
        return held

    def drop_in_a_cycle(self):
        if held := self.drop():
            held.cycle = held

    def collect(self):
        gc.collect(1)

    def fork(self, fork=os.fork):
        """The child looks at its results when it is told to, writes to them, and exits."""
        go = mmap.mmap(-1, 1)  # a pipe would need descriptors, which another thread may forbid
        if (child := fork()) == 0:
            try:
                while not go[0] and os.getppid() != 1:
                    libc.usleep(2000)
                intact = self.is_intact()
                for each in self.held:
                    each.bytes.fill(0)
                os._exit(0 if intact else 1)
            finally:
                os._exit(2)
        self.forks.append((child, go))

    def let_a_fork_exit(self):
        if self.forks:
            child, go = self.forks.pop(0)
            go[0] = 1
            assert os.waitpid(child, 0)[1] == 0, f"a fork's result changed after {self.log[-20:]}"

    def lock_memory(self):
        if held := self.pick():
            place = ctypes.c_void_p(held.bytes.ctypes.data), ctypes.c_size_t(held.bytes.nbytes)
            libc.mlock(*place)
            libc.munlock(*place)

    def empty_pool(self):
        safeproc.empty_pool()

    def receive_while_calls_fail(self):
        with self.chance.choice([no_descriptors, no_threads, no_shared_memory])():
            self.receive()


_one_fault_at_a_time = threading.Lock()


@contextlib.contextmanager
def failing(begin):
    """Another thread's fault stands in for this one, since waiting for it could stall a peer."""
    with contextlib.ExitStack() as stack:
        if _one_fault_at_a_time.acquire(False):
            stack.callback(_one_fault_at_a_time.release)
            begin(stack)
        yield


def no_descriptors():
    def begin(stack):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))

    return failing(begin)


def no_threads():
    refusal = mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start"))
    return failing(lambda stack: stack.enter_context(refusal))


def no_shared_memory():
    def begin(stack):
        for name in ("posix_fallocate", "ftruncate"):
            stack.enter_context(mock.patch(f"os.{name}", side_effect=OSError(errno.ENOSPC, "full")))

    return failing(begin)


def some_bytes(chance):
    size = chance.choice(SIZES)
    return NOISE[(start := chance.randrange(len(NOISE) - size)) : start + size]


def through_a_group(group, transport):
    def receive(chance):
        data, source = some_bytes(chance), chance.randrange(group.size())
        sent = torch.from_numpy(data.copy()) if chance.random() < 0.5 else data.copy()
        if group.rank() != source:
            sent = None
        return broadcast.broadcast_object(sent, source, group, transport=transport), data

    return receive


def through_an_arena(arena):
    """As an engine's calls go. They take the pipe if there is no room."""
    reader = ArenaReader(os.dup(arena.fd))

    def receive(chance):
        data = some_bytes(chance)
        try:
            segment = arena.put([data.data])
        except OSError:
            return data.copy(), data
        return np.frombuffer(Lease(reader, segment).frames()[0], np.uint8), data

    return receive


class Machine(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.arena = Arena(memory_file("test"))
        self.program = Program(0, through_an_arena(self.arena))

    @stateful.rule(name=st.sampled_from([*["receive"] * 5, *ACTIONS]), seed=st.integers(0, 99))
    def act(self, name, seed):
        self.program.chance.seed(seed)
        getattr(self.program, name)()

    @stateful.invariant()
    def results_are_intact(self):
        assert self.program.is_intact(), "a result changed"

    def teardown(self):
        with contextlib.closing(self.arena):
            self.program.run(0)


def check_any_sequence():
    seeded = {"derandomize": True, "database": None, "deadline": None, "phases": ["generate"]}
    quick = settings(**seeded, max_examples=30, suppress_health_check=list(HealthCheck))
    stateful.run_state_machine_as_test(Machine, settings=quick)


def run_mix(seed, steps, groups):
    """A thread for each of the two groups and two for an arena."""
    for group in groups:
        broadcast.auto_transport(group)
    arena, errors = Arena(memory_file("test")), []
    with contextlib.closing(arena):
        ways = [*map(through_a_group, groups, ("shm", "group"))]
        ways += [through_an_arena(arena)] * 2
        go = threading.Barrier(len(ways))

        def run(number):
            try:
                go.wait()
                Program(f"{seed} {number}", ways[number]).run(steps)
            except BaseException as error:
                errors.append(error)

        threads = [threading.Thread(target=run, args=[n]) for n in range(len(ways))]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        if errors:
            raise errors[0]
