"""Connections among the ranks of one host, through one memory file that they all map.

Each rank has an area of it: its state, a semaphore for each peer, the slots for the headers between
it and the host's leader, and a ring for large payloads. Readers copy everything out before they
signal, so the memory is never seen by anybody else, and can always be written again.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import operator
import os
import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._private_cpython import semaphore_at
from ..process import cpu_quota, libc, memory_file, reserve_standard_streams
from ..shm import populate
from ._ring import RING_SIZE, Ring
from ._transport import MESSAGE_LIMIT

# The words of the whole host, and those of each rank.
ALARM, OVERDUE = 0, 1
PROGRESS, WAITING_FOR, _FAILURE_SIZE, _RING_CURSOR = range(4)

_PAGE = 65536  # the largest that Linux uses
_FAILURE, _SLOTS = 128, 16384
_SLOT_SIZE = 64 + MESSAGE_LIMIT
_SEMAPHORES = _SLOTS + 4 * _SLOT_SIZE


class Address(NamedTuple):
    pid: int
    birth: int | None
    fd: int
    name: str  # random, since two like sandboxes have the same numbers
    cpus: int  # a bit for each that the process may run on


def host_key() -> object:
    """Equal for processes that may be able to share memory."""
    boot = pathlib.Path("/proc/sys/kernel/random/boot_id")  # which gVisor lacks
    machine = boot.read_text() if boot.exists() else os.uname().nodename
    return machine, _namespace("pid"), _namespace("net"), os.geteuid()


def _namespace(kind: str) -> str | None:
    """None under a gVisor that makes up a number for each path to the same namespace."""
    first, second = (os.readlink(f"/proc/{me}/ns/{kind}") for me in ("self", "thread-self"))
    return first if first == second else None


def new_address() -> Address:
    """Of this process and an empty memory file, which the caller closes once all have attached."""
    pid = int(os.readlink("/proc/self"))  # not getpid: /proc may belong to an outer namespace
    birth, cpus = _birth_time(pid), sum(1 << cpu for cpu in os.sched_getaffinity(0))
    name = f"broadcast-{os.urandom(8).hex()}"
    return Address(pid, birth, memory_file(name), name, cpus)


def _birth_time(entry: int) -> int | None:
    """None once it has ended. It goes by the numbers in /proc, which all the ranks have shown."""
    try:
        with open(f"/proc/{entry}/task/{entry}/stat", "rb") as file:  # qemu makes up the other
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return int(fields[19]) if fields and fields[0] not in b"ZX" else None


class ShmConnection:
    """To one peer. Both know what comes next, so one semaphore each way serves for all signals."""

    def __init__(self, rank: int, post: Any, take: Any, outbox: Any, inbox: Any) -> None:
        self.rank, self.post, self.take = rank, post, take
        # Two slots each way, since a rank sends a header only after its last but one was read.
        (self._outbox, self._other_outbox), (self._inbox, self._other_inbox) = outbox, inbox

    def send(self, message: bytes) -> None:
        size, body = self._outbox
        self._outbox, self._other_outbox = self._other_outbox, self._outbox
        size[0] = count = len(message)
        body[:count] = message
        self.post()  # unlike a plain flag, this orders memory on every processor

    def read(self) -> Any:
        """The message that `take` has announced. Decode it before the next is sent."""
        size, body = self._inbox
        self._inbox, self._other_inbox = self._other_inbox, self._inbox
        return body[: size[0]]


class Host:
    """The shared memory of the ranks in `addresses`. The first is the leader, and has the file."""

    def __init__(self, rank: int, addresses: dict[int, Address]) -> None:
        self.rank, self.addresses = rank, addresses
        self.leader = next(iter(addresses))
        self._ring_at = -(-(_SEMAPHORES + 64 * len(addresses)) // _PAGE) * _PAGE
        stride = self._ring_at + RING_SIZE
        self._starts = {each: _PAGE + place * stride for place, each in enumerate(addresses)}
        self._mapping = self._attach(_PAGE + len(addresses) * stride)
        memory = memoryview(self._mapping)
        self._areas = {each: memory[at : at + stride] for each, at in self._starts.items()}
        self.words = memory[:64].cast("Q")
        self.states = {each: area[:64].cast("Q") for each, area in self._areas.items()}
        self.rings = {
            each: Ring(self._mapping, at + self._ring_at, self.states[each][_RING_CURSOR:])
            for each, at in self._starts.items()
        }
        self.connections = {peer: self._connect(peer) for peer in addresses if peer != rank}

    def _attach(self, size: int) -> mmap.mmap:
        if strangers := [a.pid for each, a in self.addresses.items() if self.is_dead(each)]:
            raise OSError(f"/proc/{strangers[0]} is missing, or another process here")
        leader = self.addresses[self.leader]
        reserve_standard_streams()
        fd = os.open(f"/proc/{leader.pid}/fd/{leader.fd}", os.O_RDWR)  # only the same user may
        try:
            if leader.name not in os.readlink(f"/proc/self/fd/{fd}"):
                raise OSError(f"/proc/{leader.pid} is another process here")
            os.ftruncate(fd, size)
            mapping = mmap.mmap(fd, size)
        finally:
            os.close(fd)
        populate(mapping, 0, 64)
        populate(mapping, self._starts[self.rank], self._ring_at)
        return mapping

    def _connect(self, peer: int) -> ShmConnection:
        ours, theirs = self._semaphore(self.rank, peer), self._semaphore(peer, self.rank)
        libc().sem_init(ctypes.c_void_p(ours), 1, 0)
        # Only connections to the leader carry headers. The slots also keep the memory mapped.
        area = self._areas[max(self.rank, peer)]
        slots = [area[_SLOTS + n * _SLOT_SIZE :][:_SLOT_SIZE] for n in range(4)]
        views = [(slot[:8].cast("Q"), slot[16:]) for slot in slots]
        boxes = (views[:2], views[2:]) if self.rank < peer else (views[2:], views[:2])
        return ShmConnection(peer, semaphore_at(ours).release, semaphore_at(theirs).acquire, *boxes)

    def _semaphore(self, poster: int, taker: int) -> int:
        """Its address in this process."""
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) + _SEMAPHORES
        return base + self._starts[poster] + 64 * [*self.addresses].index(taker)

    def holding_up(self, rank: int) -> int | None:
        """The peer on this host that `rank` waits for. None if it has signalled and `rank` lags.

        A leader that waits for another host names the late ranks itself, unless it is frozen.
        """
        peer = self.states[rank][WAITING_FOR] - 1 if rank in self.states else -1
        if peer not in self.states:
            return None
        signals = ctypes.c_int()
        libc().sem_getvalue(ctypes.c_void_p(self._semaphore(peer, rank)), ctypes.byref(signals))
        return None if signals.value > 0 else int(peer)

    def has_a_core_each(self) -> bool:
        """Ranks that are pinned see only their own cores, so count those of them all."""
        cpus = functools.reduce(operator.or_, (each.cpus for each in self.addresses.values()))
        return len(self.addresses) <= min(cpus.bit_count(), cpu_quota() or math.inf)

    def is_dead(self, rank: int) -> bool:
        address = self.addresses[rank]
        try:
            return _birth_time(address.pid) != address.birth
        except OSError:  # such as having no descriptor left, which says nothing about the peer
            return False

    def publish_failure(self, message: bytes) -> None:
        """Only a rank's first failure is written, so a reader never sees half of one."""
        state = self.states[self.rank]
        if not state[_FAILURE_SIZE]:
            self._areas[self.rank][_FAILURE:_SLOTS][: len(message)] = message
            libc().sched_yield()  # a system call, so that the text is there before its size
            state[_FAILURE_SIZE] = len(message)

    def failures(self) -> Iterator[memoryview]:
        for rank, state in self.states.items():
            if size := state[_FAILURE_SIZE]:
                yield self._areas[rank][_FAILURE : _FAILURE + size]
