"""A pipe whose reader the kernel kills when the last writer is gone.

Unlike PR_SET_PDEATHSIG it follows a process and not a thread, and it needs no code to run.
"""

from __future__ import annotations

import functools
import os
import select
import signal


def die_with_writer(lifeline: int) -> None:
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    ended = select.poll()
    ended.register(lifeline, select.POLLIN)
    if ended.poll(0):
        os._exit(1)


@functools.cache
def tie_forks_to_this_process() -> None:
    """Every later fork that does not exec, and its own forks, die with this process."""
    held = list(os.pipe())
    pipe = os.fstat(held[0])

    def in_child() -> None:
        inherited, held[:] = held[:], []
        path = f"/proc/self/fd/{inherited[0]}" if inherited else ""
        # A parent that has closed its descriptors, as a keeper does, looks after its own forks.
        if os.path.exists(path) and os.path.samestat(os.stat(path), pipe):
            held.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # one owner for each opening
            for fd in inherited:
                os.close(fd)
            die_with_writer(held[0])

    os.register_at_fork(after_in_child=in_child)
