"""The wire among the ranks of one host.

Each rank writes to its own memory file: a few words of state, a semaphore for each reader, two
slots for notes, and an arena for parcels that do not fit a slot. Two slots are enough, because a
rank starts a round only after all others have finished the last but one.
"""

from __future__ import annotations

import _multiprocessing
import dataclasses
import mmap
import os
import pickle
import struct
import time
from typing import Any, NamedTuple

from ..errors import BroadcastError, SafeprocError
from ..process._keeper import birth_time
from ..process._system import memory_file, usable_cpus
from ..shm._arena import Arena
from ..shm._layout import pack_into, packed_size, unpack_copy
from ..shm._leases import ArenaReader
from ..shm._mapping import libc, map_range
from ._wire import EVERYONE, TROUBLE, Members, Parcel, Parcels, Wire

INLINE_LIMIT = 128 << 10

_FINISHED, _COPYING_IN, _GAVE_UP_IN = 0, 1, 8  # the words of state, which hold rounds
_FAREWELL, _SEMAPHORES, _SLOTS = 128, 4096, 65536
_SLOT_SIZE = INLINE_LIMIT + 65536
_BOARD_SIZE = _SLOTS + 2 * _SLOT_SIZE
_NOTE = struct.Struct("QQqQQQ")  # round, tag, to, kind, size, offset
_NOTHING, _ONE_FRAME, _FRAMES, _SEGMENT, _NO_ROOM = range(5)
_SPINS, _YIELD_SECONDS, _COPY_SECONDS, _CHECK_SECONDS = 500, 0.001, 0.02, 0.2


class Address(NamedTuple):
    pid: int
    birth: int | None
    fd: int
    inode: int


@dataclasses.dataclass(slots=True)
class _Peer:
    rank: int
    address: Address
    memory: memoryview
    state: memoryview
    take: Any  # acquires the semaphore that it posts for us
    arena: ArenaReader


def host_key() -> object:
    """Equal for processes that may be able to share memory."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
        return boot.read(), *namespaces, os.geteuid()


def _semaphore_at(address: int) -> Any:
    """multiprocessing's wrapper costs a fifth of a ctypes call, and its waits heed Ctrl-C."""
    wrapper: Any = _multiprocessing.SemLock
    return wrapper._rebuild(address, 1, wrapper.SEM_VALUE_MAX, None)


class ShmWire:
    """Make one on every rank, pass the addresses round, and then `attach`."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._peers: list[_Peer] = []
        self._round = 0
        self.fallback: Wire | None = None  # for parcels that find no room
        fd = memory_file("broadcast")
        try:
            os.posix_fallocate(fd, 0, _BOARD_SIZE)
            self._board = map_range(fd, 0, _BOARD_SIZE, mmap.MAP_SHARED)
        except BaseException:
            os.close(fd)
            raise
        self._memory = self._board.view(_BOARD_SIZE)
        self._state = self._memory.cast("Q")
        self._arena = Arena(fd, _BOARD_SIZE)
        self._posts: list[Any] = []
        self.address = Address(os.getpid(), birth_time(os.getpid()), fd, os.fstat(fd).st_ino)

    def attach(self, addresses: dict[int, Address]) -> None:
        self._places = {rank: place for place, rank in enumerate(addresses)}
        if len(addresses) > (_SLOTS - _SEMAPHORES) // 64:
            raise OSError(f"{len(addresses)} ranks are too many for one host")
        self._spins = range(_SPINS if len(addresses) <= usable_cpus() else 0)
        mine = self._places[self._members.rank]
        for rank, address in addresses.items():
            if rank == self._members.rank:
                continue
            ours = self._board.address + _SEMAPHORES + 64 * self._places[rank]
            libc().sem_init(ours, 1, 0)
            self._posts.append(_semaphore_at(ours).release)
            # The kernel lets only the same user open this.
            arena = ArenaReader(os.open(f"/proc/{address.pid}/fd/{address.fd}", os.O_RDWR), mine)
            try:
                if os.fstat(arena.fd).st_ino != address.inode:
                    raise OSError(f"/proc/{address.pid} is another process here")
                board = map_range(arena.fd, 0, _BOARD_SIZE, mmap.MAP_SHARED)
            except BaseException:
                arena.close()
                raise
            memory = board.view(_BOARD_SIZE)
            take = _semaphore_at(board.address + _SEMAPHORES + 64 * mine).acquire
            self._peers.append(_Peer(rank, address, memory, memory.cast("Q"), take, arena))

    def exchange(
        self,
        tag: int,
        parcel: Parcel | None,
        to: int,
        deadline: float | None,
        into: Parcel | None = None,
    ) -> Parcels | None:
        now = self._round + 1
        slot = _SLOTS + (now & 1) * _SLOT_SIZE
        body = slot + 64
        kind = size = offset = 0
        if parcel is not None:
            if len(parcel) == 1 and (size := len(parcel[0])) <= INLINE_LIMIT:
                kind = _ONE_FRAME
                self._memory[body : body + size] = parcel[0]
            elif (size := packed_size(parcel)) <= INLINE_LIMIT:
                kind = _FRAMES
                pack_into(self._memory[body:], parcel)
            else:
                self._state[_COPYING_IN] = now
                kind, offset, size = self._put(parcel, size, to)
        _NOTE.pack_into(self._memory, slot, now, tag, to, kind, size, offset)
        for post in self._posts:
            post()  # unlike a plain flag, this orders memory on every processor

        parcels: Parcels = {}
        agreed, fits = tag != TROUBLE, kind != _NO_ROOM
        for peer in self._peers:
            if not peer.take(False):
                self._wait_for(peer, now, deadline)
            if 0 < peer.state[_GAVE_UP_IN] <= now:
                self._check(now)
            _, their_tag, their_to, kind, size, offset = _NOTE.unpack_from(peer.memory, slot)
            if their_tag != tag:
                agreed = False
            if not kind:
                continue
            if kind == _NO_ROOM:
                fits = False
            elif their_to != EVERYONE and their_to != self._members.rank:
                pass
            elif kind == _SEGMENT:  # taken even in vain, or it would never be free again
                parcels[peer.rank] = peer.arena.get(offset, size)
            else:
                block = peer.memory[body : body + size]
                parcels[peer.rank] = [block.tobytes()] if kind == _ONE_FRAME else unpack_copy(block)
        self._round = self._state[_FINISHED] = now
        if not agreed:
            return None
        if fits:
            return parcels
        assert self.fallback is not None
        return self.fallback.exchange(tag, parcel, to, deadline, into)

    def _put(self, parcel: Parcel, size: int, to: int) -> tuple[int, int, int]:
        readers = [self._places[p.rank] for p in self._peers if to in (EVERYONE, p.rank)]
        if not readers:
            return _NOTHING, 0, 0
        try:
            return _SEGMENT, *self._arena.put(parcel, size, readers)
        except OSError:
            return _NO_ROOM, 0, 0

    def _wait_for(self, peer: _Peer, now: int, deadline: float | None) -> None:
        """Spin briefly, then yield, then sleep: a long spin starves a peer on the same core."""
        take = peer.take
        for _ in self._spins:
            if take(False):
                return
        started, give_way = time.monotonic(), libc().sched_yield
        # Waking a core is slow, so stay up for a parcel that is on its way, if cores are spare.
        while (waited := time.monotonic() - started) < _YIELD_SECONDS or (
            self._spins and peer.state[_COPYING_IN] == now and waited < _COPY_SECONDS
        ):
            give_way()
            if take(False):
                return
        deadline = self._members.deadline(deadline)
        while True:
            if take(True, min(_CHECK_SECONDS, deadline - time.monotonic())):
                return
            self._check(now)
            if time.monotonic() >= deadline:
                slot = (_SLOTS + (now & 1) * _SLOT_SIZE) // 8
                late = [other.rank for other in self._peers if other.state[slot] != now]
                raise self._members.late(late or [peer.rank])

    def _check(self, now: int) -> None:
        for peer in self._peers:
            dead = birth_time(peer.address.pid) != peer.address.birth
            if 0 < peer.state[_GAVE_UP_IN] <= now:
                raise self._members.farewell(peer.rank, bytes(peer.memory[_FAREWELL:_SEMAPHORES]))
            if dead and peer.state[_FINISHED] < now:
                raise self._members.gone(peer.rank, f"its process {peer.address.pid} has ended")

    def give_up(self, error: SafeprocError) -> None:
        if self._state[_GAVE_UP_IN]:
            return
        pickled = pickle.dumps(error)
        if len(pickled) > _SEMAPHORES - _FAREWELL:
            pickled = pickle.dumps(BroadcastError(f"{error!s:.500}", getattr(error, "rank", None)))
        self._memory[_FAREWELL : _FAREWELL + len(pickled)] = pickled
        libc().sched_yield()  # a system call, so that the text is there before the mark
        self._state[_GAVE_UP_IN] = self._round + 1
        for post in self._posts:
            post()
        if self.fallback is not None:
            self.fallback.give_up(error)

    def close(self) -> None:
        self._arena.close()
        for peer in self._peers:
            peer.arena.close()
        if self.fallback is not None:
            self.fallback.close()
