"""The callers' side of the driver: what all the handles of one launch share."""

from __future__ import annotations

import atexit
import copy
import logging
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from ..errors import SafeprocError
from ._call import Call
from ._driver import Driver
from ._interrupts import close_or_hurry
from ._receivers import Receiver, error_of

CLOSE_SECONDS = 5.0

_BYTES_FOR_EACH_CALL = 1024  # the bookkeeping counts towards the limit too


class Client:
    """The engines close when the last handle, stream or future that holds this is gone."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.plan = driver, driver.plan
        self.ranks_lack_main = driver.runtime.needs_recipe
        self.batched: frozenset[str] = frozenset()  # the names of those methods
        self.restoring: dict[int, int] = {}  # by thread, the generation that it runs on_restart for
        self._supervisor, self._pid = driver.supervisor, os.getpid()
        # Running totals of bytes. Their difference is on its way to the supervisor. Callers may
        # race for them, which at worst lets a call be copied before it has room.
        self._posted = self._taken = 0
        self._at_exit = _AtExit(driver)
        weakref.finalize(self, self._at_exit.request_close)
        atexit.register(self._at_exit.close)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise SafeprocError("these engines belong to the process that launched them")

    def check_open(self) -> None:
        self.check_process()
        if (error := self._supervisor.error) is not None:
            raise copy.copy(error)

    def send(self, call: Call, receiver: Receiver, arguments: Sequence[Any]) -> bool:
        """`arguments` has the frames for all ranks, or for each. False if they must wait for room.

        The check for room may be out of date. That is harmless, as the supervisor repeats it.
        """
        if self._supervisor.error is not None or os.getpid() != self._pid:
            self.check_open()
        size = _BYTES_FOR_EACH_CALL
        for frames in arguments:
            size += sum(map(len, frames))
        call.size, calls = size, self._supervisor.calls
        if self.restoring and not call.generation:
            call.generation = self.restoring.get(threading.get_ident(), 0)
        stored = bool(call.generation) or (
            not calls.blocked and calls.has_room(size, max(self._posted - self._taken, 0))
        )
        if stored:
            self.driver.store(call, arguments)
        else:
            receiver.frames = arguments
        posted = self._posted + size
        self.driver.post(self._submit, call, posted)
        self._posted = posted
        return stored

    def note_read(self, call: Call, read: int, deadline: float) -> None:
        self.driver.post(self._note_read, call, read, deadline)

    def leave(self, call: Call, receiver: Receiver) -> None:
        """The caller waits no more. Its arguments are its own again when this returns."""
        if call.done or os.getpid() != self._pid:
            return
        if receiver.frames is None:
            self.driver.post(self._cancel, call)
        else:
            self.driver.ask(lambda: self._cancel(call))

    def close(self, timeout: float) -> None:
        if os.getpid() == self._pid:
            failure = close_or_hurry(self.driver.close, timeout)
            if self.driver.has_ended:
                atexit.unregister(self._at_exit.close)
            if failure and (error := error_of(failure)):
                raise error

    # These run on the driver's thread.

    def _submit(self, call: Call, posted: int) -> None:
        self._supervisor.submit(call, time.monotonic())
        self._taken = posted

    def _note_read(self, call: Call, read: int, deadline: float) -> None:
        self._supervisor.calls.note_read(call, read, deadline, time.monotonic())

    def _cancel(self, call: Call) -> None:
        self._supervisor.calls.cancel(call, time.monotonic())


class _AtExit:
    """Closes engines that nobody has closed. It must not refer to their client."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._pid = driver, os.getpid()

    def request_close(self) -> None:
        if os.getpid() == self._pid:
            self._driver.request_close(CLOSE_SECONDS)

    def close(self) -> None:
        if os.getpid() == self._pid and (failure := self._driver.close(CLOSE_SECONDS)):
            logging.getLogger("safeproc").error("%s", failure.error)
