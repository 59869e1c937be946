"""Any number of descriptors over a Unix socket. They stay open on the way, if the sender ends."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Sequence

_AT_ONCE = 253  # the kernel's limit for one message
_MORE, _LAST = b"+", b"."


def send_descriptors(link: socket.socket, fds: Sequence[int]) -> None:
    for start in range(0, max(len(fds), 1), _AT_ONCE):
        end = start + _AT_ONCE
        socket.send_fds(link, [_MORE if end < len(fds) else _LAST], fds[start:end])


def receive_descriptors(link: socket.socket) -> list[int]:
    fds: list[int] = []
    mark, is_cut = _MORE, False
    while mark == _MORE:
        mark, more, flags, _ = socket.recv_fds(link, 1, _AT_ONCE)
        is_cut |= bool(flags & socket.MSG_CTRUNC)
        fds += more
        for fd in more:
            os.set_inheritable(fd, False)
    if is_cut or not mark:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) if is_cut else EOFError
    return fds
