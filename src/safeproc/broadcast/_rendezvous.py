"""`join`: how processes that different launchers started find each other.

A member counts as present only while it holds a connection or a lock. So nothing is left of one
that has given up or died, and an address can be used again at once. When all are present, rank 0
opens a new store, and tells the others where.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import math
import operator
import os
import pathlib
import selectors
import socket
import struct
import time
import urllib.parse
from collections.abc import Iterable
from typing import Any

import msgspec
import torch.distributed as dist

from ..errors import BroadcastError, DeadlineError
from ._groups import form_group, new_listener, open_store
from ._wait import seconds_of

_POLL_SECONDS = 0.02
_STORE_SECONDS = 10.0
_LINE_LIMIT = 1 << 20


class _Hello(msgspec.Struct):
    rank: int
    size: int
    hostname: str = ""


class _News(msgspec.Struct, forbid_unknown_fields=True):
    """From rank 0: who is absent so far, why a member is refused, or where the store is."""

    absent: list[int] = []
    refusal: str = ""
    store: tuple[str, int] | None = None


def join(address: str, rank: int, world_size: int, *, timeout: float | None = 120) -> Any:
    """A new process group, beside any default group, of the processes that give this address.

    It is "tcp://host:port", where rank 0 listens, or "file://path" on a file system that all share.
    """
    rank, size = operator.index(rank), operator.index(world_size)
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} does not fit a world_size of {size}")
    deadline = time.monotonic() + seconds_of(math.inf if timeout is None else timeout)
    attempt = _Attempt(str(address).strip(), rank, size, deadline)
    scheme, _, place = attempt.address.partition("://")
    if scheme.lower() == "file" and place:
        store, own_host = attempt.meet_at_file(pathlib.Path(place))
    else:
        host, port = _host_and_port(attempt.address)
        store, own_host = (attempt.connect if rank else attempt.listen)(host, port)
    group = form_group(
        store, rank, size, own_host, max(deadline - time.monotonic(), _STORE_SECONDS)
    )
    store.set_timeout(dist.default_pg_timeout)  # NCCL uses it later
    return group


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(address)
        if url.scheme == "tcp" and url.port and url.hostname not in (None, "0.0.0.0", "::"):
            return str(url.hostname), url.port
    forms = '"tcp://host:port", with a host at which rank 0 can be reached, or "file://path"'
    raise ValueError(f"an address is {forms}; not {address!r}")


class _Attempt:
    """Each way to meet gives the store, and this rank's own address on the way to rank 0."""

    def __init__(self, address: str, rank: int, size: int, deadline: float) -> None:
        self.address, self._rank, self._size, self._deadline = address, rank, size, deadline
        self._came = {rank}
        self._obstacle = ""  # why rank 0 could not be reached at the last try

    def listen(self, host: str, port: int) -> tuple[Any, str]:
        try:
            listener = new_listener(host, port)
        except OSError as error:
            hint = " (is another process rank 0?)" * (error.errno == errno.EADDRINUSE)
            raise BroadcastError(
                f"rank 0 cannot listen at {self.address}{hint}: {error}", 0
            ) from None
        with contextlib.ExitStack() as stack:
            events = stack.enter_context(selectors.DefaultSelector())
            events.register(stack.enter_context(listener), selectors.EVENT_READ)
            members: dict[int, socket.socket] = {}
            while len(members) < self._size - 1:
                before = set(members)
                for key, _ in events.select(self._seconds_left(self._absent([0, *members]))):
                    peer: Any = key.fileobj
                    if peer is listener:
                        peer = stack.enter_context(listener.accept()[0])
                        events.register(peer, selectors.EVENT_READ, bytearray())
                    elif not self._hear(peer, key.data, members):
                        events.unregister(peer)
                        members = {rank: each for rank, each in members.items() if each is not peer}
                        peer.close()
                if before != members.keys():
                    _tell(members.values(), _News(self._absent([0, *members])))
            host = listener.getsockname()[0]
            listener.close()  # a member that joins again must not find this try
            store, news = _host_store(host)
            _tell(members.values(), news)
        return store, host

    def _hear(self, peer: socket.socket, heard: bytearray, members: dict[int, Any]) -> bool:
        """False if the connection is over."""
        try:
            heard += (data := peer.recv(4096))
            if not data or len(heard) > 4096 or peer in members.values():
                return False
            if not heard.endswith(b"\n"):
                return True
            hello = msgspec.json.decode(heard, type=_Hello)
        except (OSError, ValueError, msgspec.DecodeError):
            return False
        if refusal := self._objection(hello, hello.rank in members):
            _tell([peer], _News(refusal=refusal))
            return False
        members[hello.rank] = peer
        return True

    def connect(self, host: str, port: int) -> tuple[Any, str]:
        """It keeps trying, since rank 0 may come late, or give up and come again."""
        absent = [0]
        while True:
            news, seconds = _News(), self._seconds_left(absent)
            with (
                contextlib.suppress(OSError, ValueError, msgspec.DecodeError),
                self._connection(host, port, seconds) as link,
                link.makefile("rb") as lines,
            ):
                own_host = link.getsockname()[0]
                _tell([link], _Hello(self._rank, self._size))
                while not (news.store or news.refusal):
                    link.settimeout(max(self._deadline - time.monotonic(), 1e-3))
                    news = msgspec.json.decode(lines.readline(_LINE_LIMIT), type=_News)
                    absent = news.absent or absent
            if news.refusal:
                raise BroadcastError(news.refusal, self._rank)
            if news.store:
                return _visit_store(host, news.store[1]), own_host
            time.sleep(_POLL_SECONDS)

    def _connection(self, host: str, port: int, seconds: float) -> socket.socket:
        try:
            link, self._obstacle = socket.create_connection((host, port), seconds), ""
        except OSError as error:
            self._obstacle = f" ({error})"
            raise
        if link.getsockname() == link.getpeername():
            # While nobody listens, Linux may pick this very port for our end. Rank 0 needs it.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            link.close()
            raise ConnectionRefusedError
        return link

    def meet_at_file(self, path: pathlib.Path) -> tuple[Any, str]:
        """Each member locks a file of its own beside `path`, and rank 0 writes its news into it."""
        import fcntl

        if not path.parent.is_dir():
            raise FileNotFoundError(f"the folder of {self.address} does not exist")
        paths = [path.with_name(f"{path.name}.safeproc-{rank}") for rank in range(self._size)]
        own = _Hello(self._rank, self._size, socket.gethostname())
        with open(paths[self._rank], "a+b", 0) as file, contextlib.ExitStack() as stack:
            deadline = time.monotonic() + 1  # another member may be testing the lock
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise BroadcastError(self._objection(own, is_taken=True), self._rank)
                time.sleep(_POLL_SECONDS / 4)
            stack.callback(paths[self._rank].unlink, missing_ok=True)
            file.truncate(0)
            file.write(msgspec.json.encode(own) + b"\n")
            return self._wait_at_files(paths)

    def _wait_at_files(self, paths: list[pathlib.Path]) -> tuple[Any, str]:
        while True:
            hellos = {rank: hello for rank, path in enumerate(paths) if (hello := _present(path))}
            if self._rank and 0 in hellos and (refusal := self._objection(hellos[0], False)):
                raise BroadcastError(refusal, self._rank)
            hellos = {rank: hello for rank, hello in hellos.items() if hello.size == self._size}
            if self._rank == 0 and len(hellos) == self._size:
                return self._open_store_for(paths[1:], {each.hostname for each in hellos.values()})
            if line := paths[self._rank].read_bytes().split(b"\n")[1:-1]:
                news = msgspec.json.decode(line[0], type=_News)
                if news.store is None:
                    raise BroadcastError(news.refusal, 0)
                return _visit_store(*news.store), _own_host_toward(*news.store)
            self._seconds_left(self._absent(hellos))
            time.sleep(_POLL_SECONDS)

    def _open_store_for(self, paths: list[pathlib.Path], hostnames: set[str]) -> tuple[Any, str]:
        try:
            host = "127.0.0.1" if len(hostnames) == 1 else _address_for_other_hosts()
            store, news = _host_store(host)
        except OSError as error:
            refusal = f"rank 0 cannot listen for the others at {self.address}: {error}"
            _append(paths, _News(refusal=refusal))
            raise BroadcastError(refusal, 0) from None
        _append(paths, news)
        return store, host

    def _objection(self, hello: _Hello, is_taken: bool) -> str:
        if hello.size != self._size:
            sizes = f"{hello.size} on rank {hello.rank}, and {self._size} on rank {self._rank}"
            return f"the world_size at {self.address} is {sizes}"
        if is_taken or not 0 <= hello.rank < self._size:
            return f"another process is rank {hello.rank} at {self.address}"
        return ""

    def _absent(self, present: Iterable[int]) -> list[int]:
        """The ranks to blame: those that never came, or if all did, those that have left since."""
        here = set(present)
        self._came |= here
        everyone = set(range(self._size))
        return sorted(everyone - self._came or everyone - here)

    def _seconds_left(self, absent: list[int]) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise DeadlineError(
                f"join timed out at {self.address} waiting for ranks {absent}{self._obstacle}",
                absent,
            )
        return min(left, _STORE_SECONDS)


def _tell(peers: Iterable[socket.socket], message: _Hello | _News) -> None:
    line = msgspec.json.encode(message) + b"\n"
    for peer in peers:
        with contextlib.suppress(OSError):  # its reader finds out that it is gone
            peer.sendall(line, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _append(paths: Iterable[pathlib.Path], news: _News) -> None:
    for path in paths:
        with contextlib.suppress(OSError), open(path, "r+b") as file:  # its member may have left
            file.seek(0, os.SEEK_END)
            file.write(msgspec.json.encode(news) + b"\n")


def _address_for_other_hosts() -> str:
    name = socket.gethostname()
    try:
        address = socket.gethostbyname(name)
    except OSError as error:
        problem = f"does not resolve ({error})"
    else:
        if not ipaddress.ip_address(address).is_loopback:
            return address
        problem = f"stands for {address}"  # as Debian and Ubuntu set a host up
    raise OSError(
        f"other hosts cannot reach it by its host name, {name!r}, which {problem}; "
        'join at "tcp://host:port" instead'
    )


def _host_store(host: str) -> tuple[Any, _News]:
    listener = new_listener(host)
    port = listener.getsockname()[1]
    return open_store(host, port, _STORE_SECONDS, listener), _News(store=(host, port))


def _visit_store(host: str, port: int) -> Any:
    try:
        return open_store(host, port, _STORE_SECONDS, None)
    except RuntimeError as error:
        raise BroadcastError(f"rank 0 cannot be reached at port {port}: {error}", 0) from error


def _own_host_toward(host: str, port: int) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # which sends nothing
        return str(probe.getsockname()[0])


def _try_lock(file: Any, kind: int) -> bool:
    import fcntl

    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _present(path: pathlib.Path) -> _Hello | None:
    """The member that waits at this file, and has had no answer yet."""
    import fcntl

    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(path, "rb") as file:
        if not _try_lock(file, fcntl.LOCK_SH):
            return msgspec.json.decode(file.read(), type=_Hello)  # an answer would trail it
    return None
