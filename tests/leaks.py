"""What this process holds: descendants, descriptors and shared memory."""

import contextlib
import gc
import multiprocessing
import os
import time
from multiprocessing import resource_tracker

import psutil

import safeproc
from safeproc.process import _template


def warm_up():
    """These are meant to last as long as their owner."""
    if not _template.plain_template.is_warm():
        process = safeproc.get_context("template").Process(target=int)
        process.start()
        process.join()
        process.close()
    resource_tracker.ensure_running()
    multiprocessing.RawValue("i")  # its heap stays


def holdings():
    held = set()
    for child in psutil.Process().children(recursive=True):
        held.add(f"process {child.pid}")
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target != "/dev/urandom":
                held.add(f"descriptor {fd} -> {target}")
    with open("/proc/self/maps") as maps:
        held.update(line for line in maps if "memfd:safeproc" in line or "/dev/shm/" in line)
    return held


def leaked_since(before, look=holdings):
    deadline = time.monotonic() + 10
    while (leaked := look() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    return leaked
