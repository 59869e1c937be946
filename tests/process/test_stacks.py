import contextlib
import functools
import os

from safeproc.process import _stacks

from harness import python, started


def test_a_dump_that_is_held_up_halfway_arrives_whole(monkeypatch):
    """The script blocks the signal as a handler does, and pauses as a busy machine makes it."""
    script = """
        import os, signal, sys, time
        from safeproc.process._stacks import _dump_signal
        fd, number = int(sys.argv[1]), _dump_signal()
        signal.signal(number, print)
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        print(flush=True)
        signal.sigwait([number])
        os.write(fd, b"first half")
        time.sleep(0.2)
        os.write(fd, b", second half")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    """
    monkeypatch.setattr(_stacks, "_ANSWER_SECONDS", 60)
    with (
        contextlib.closing(_stacks.StackFile()) as file,
        started([*python(script), str(file.fd)], pass_fds=[file.fd]) as child,
    ):
        child.stdout.readline()
        collect = file.ask(child.pid, functools.partial(os.kill, child.pid))
        assert collect() == "first half, second half"


def test_a_dump_is_read_even_after_the_wait_for_another_took_all_the_time(monkeypatch):
    monkeypatch.setattr(_stacks, "_ANSWER_SECONDS", 0)
    monkeypatch.setattr(_stacks, "_has_dump_signal", lambda *_: True)
    with contextlib.closing(_stacks.StackFile()) as file:
        assert file.ask(os.getpid(), lambda _: os.write(file.fd, b"stack"))() == "stack"
