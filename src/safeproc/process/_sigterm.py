"""SIGTERM in a rank. SLURM and Kubernetes send it to every process of a job at once.

That one is for the owner, who may need its ranks to save. One for the rank alone still ends it.
"""

from __future__ import annotations

import os
import select
import signal

_SAME_SWEEP_SECONDS = 0.25

_keeper_terminated = -1


def set_keeper_terminated(fd: int) -> None:
    global _keeper_terminated
    os.set_inheritable(fd, False)
    _keeper_terminated = fd


def leave_a_jobs_sigterm_to_the_owner() -> None:
    signal.signal(signal.SIGTERM, _on_sigterm)
    os.register_at_fork(after_in_child=_forget)


def _on_sigterm(*_: object) -> None:
    keeper = select.poll()
    keeper.register(_keeper_terminated, select.POLLIN)
    if not keeper.poll(_SAME_SWEEP_SECONDS * 1000):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)


def _forget() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
