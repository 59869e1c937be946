"""Real processes for tests: scripts in a fresh interpreter, and ranks with a gloo group."""

import contextlib
import ctypes
import datetime
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback

import cloudpickle
import psutil

import safeproc
from safeproc.process._proc import is_gvisor

TESTS = os.path.dirname(__file__)
ROOT = os.path.dirname(TESTS)
SOURCE, EXAMPLES = os.path.join(ROOT, "src"), os.path.join(ROOT, "examples")
# Under gVisor an interface's name stands for IPv4 or IPv6 at random, and the host is local anyway.
LOOPBACK = {} if is_gvisor() else {"GLOO_SOCKET_IFNAME": "lo"}
NOBODY, PR_SET_DUMPABLE = 65534, 4


def script_env(**extra):
    path = os.pathsep.join(filter(None, [SOURCE, TESTS, EXAMPLES, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **extra}


@contextlib.contextmanager
def started(command, *, env=None, **options):
    """A process with text pipes, in a session of its own that is killed afterwards."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(
        command, env=script_env(**env or {}), text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_command(command, *, timeout=100, check=True, **options):
    with started(command, **options) as process:
        out, err = process.communicate(timeout=timeout)
    assert not check or process.returncode == 0, f"exit {process.returncode}\n{out}\n{err}"
    out = re.sub(r".*\[Gloo\] Rank .*\n", "", out)  # torch 2.8 announces each group
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def run_script(source, **options):
    """Run `source` in a fresh interpreter, and return what it printed."""
    return run_command(python(source), **options).stdout


def wait_until(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.005)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def become_another_user():
    try:
        os.setuid(NOBODY)
    except OSError:
        return False
    return ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0) == 0  # as if it had logged in


def by_value(thing):
    """Pickle `thing` so that a process that cannot import its test module can load it."""
    module = sys.modules[thing.__module__]
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(thing)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _rank_main(work, rank, world_size, folder, init, result):
    import warnings

    import torch
    import torch.distributed as dist

    try:
        work = cloudpickle.loads(work)
        torch.set_num_threads(1)
        os.environ.update(LOOPBACK)
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        store = dist.FileStore(f"{folder}/store", -1)
        if init:
            limit = datetime.timedelta(seconds=60)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=world_size, timeout=limit
            )
        outcome = True, work(rank) if init else work(rank, store)
    except BaseException:
        outcome = False, traceback.format_exc()
    result.send_bytes(cloudpickle.dumps(outcome))
    time.sleep(3600)  # the peers may still need this rank


def in_child(test):
    """For a test that starts a GPU's driver, after which this process could never fork."""

    @functools.wraps(test)
    def run(**fixtures):
        pickled = by_value(test)
        outcome = run_ranks(lambda *_: [cloudpickle.loads(pickled)(**fixtures)], 1, init=False)
        assert outcome == [[None]]

    return run


def run_ranks(work, world_size=2, *, init=True, timeout=100):
    """Run `work(rank)` on each rank of a new gloo group, and return the values in rank order.

    With `init=False` there is no group, and the call is `work(rank, store)`. A rank that dies
    gives None. Warnings are errors.
    """
    from multiprocessing.connection import wait

    context = safeproc.get_context("template")
    values = [None] * world_size
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        waiting = {}
        for rank in range(world_size):
            reader, writer = context.Pipe(duplex=False)
            arguments = by_value(work), rank, world_size, folder, init, writer
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            writer.close()
            for undo in (reader.close, process.close, process.join, process.kill):
                stack.callback(undo)
            waiting[reader] = rank
        deadline = time.monotonic() + timeout
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} did not finish"
            for reader in ready:
                rank = waiting.pop(reader)
                with contextlib.suppress(EOFError):
                    passed, values[rank] = cloudpickle.loads(reader.recv_bytes())
                    assert passed, f"rank {rank}:\n{values[rank]}"
    return values
