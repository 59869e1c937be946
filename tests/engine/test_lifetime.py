"""Nothing outlives its owner."""

import contextlib
import gc
import glob
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest
import torch

import safeproc
from safeproc._private_cpython import _Condition
from safeproc.engine._driver import Driver
from safeproc.engine._receivers import ThreadReceiver
from safeproc.shm import Arena

from harness import (
    become_another_user,
    is_gone,
    python,
    run_command,
    run_ranks,
    run_script,
    started,
    wait_until,
)
from probes import Faulty, Probe, SlowToDecode, start_children, strike, wait_for_file

OWNER = """
    import os, sys, threading, time, torch, safeproc, probes
    method, phase, folder = sys.argv[1:]

    def settle(now):
        if now == "constructor":
            probes.start_children()
        if now == phase:
            open(f"{folder}/{os.getpid()}.ready", "w").close()
            {"idle": int, "stopped": probes.FAULTS["SIGSTOP"]}.get(now, probes.hold_the_gil)()

    def start():
        global engines
        engines = safeproc.launch(
            probes.Probe, (settle, "constructor"), world_size=2, start_method=method)

    # From a thread that ends, which is what fools PR_SET_PDEATHSIG.
    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    held = engines.call("echo", torch.ones(1 << 20))
    engines.call("run", safeproc.broadcast.broadcast_object, held)
    for step in ("idle", "stopped", "call"):
        engines.call("run", settle, step)
        if step == phase:
            time.sleep(600)
"""


def start_owner(method, phase, folder):
    (folder / "tmp").mkdir()
    command = [*python(OWNER), method, phase, str(folder)]
    return started(command, env={"TMPDIR": str(folder / "tmp")})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "phase"),
    [
        *(("fork", phase) for phase in ("constructor", "idle", "call", "stopped")),
        ("template", "constructor"),
        ("template", "idle"),
        ("spawn", "call"),
    ],
)
def test_sigkill_of_the_owner_ends_every_descendant(method, phase, tmp_path):
    with start_owner(method, phase, tmp_path) as owner:
        wait_until(lambda: len(list(tmp_path.glob("*.ready"))) == 2 or owner.poll(), 90)
        family = psutil.Process(owner.pid).children(recursive=True)
        wait_until(lambda: sum(process.name() == "sleep" for process in family) >= 4)
        assert not any("/dev/shm" in m.path for p in family for m in p.memory_maps())
        owner.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in family))
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["template", "spawn"])
def test_sigkill_of_the_owner_while_the_interpreter_starts(method):
    script = f"""
        import safeproc
        safeproc.launch(eval, ("__import__('time').sleep(600)",), start_method={method!r})
    """
    with started(python(script)) as owner:
        family = wait_until(lambda: psutil.Process(owner.pid).children(recursive=True), 60)
        owner.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in family))


def test_multiprocessing_does_leave_an_orphan():
    script = """
        import multiprocessing, os, time
        context = multiprocessing.get_context("fork")
        child = context.Process(target=time.sleep, args=(600,), daemon=True)
        child.start()
        print(child.pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    with started(python(script)) as owner:
        pid = int(owner.stdout.readline())
        owner.wait()
        time.sleep(0.5)
        assert not is_gone(pid)


@pytest.mark.parametrize("end", ["death", "close"])
def test_a_ranks_children_go_with_it(end):
    with safeproc.launch(Probe, start_method="template") as engines:
        children = engines[0].call("run", start_children)
        if end == "death":
            os.kill(engines.pids[0], signal.SIGKILL)
            wait_until(lambda: all(map(is_gone, children)))
    assert all(map(is_gone, children))


@pytest.mark.parametrize("method", ["fork", "template"])
def test_engines_outlive_the_thread_that_launched_them(method):
    made = []
    thread = threading.Thread(
        target=lambda: made.append(safeproc.launch(Probe, start_method=method))
    )
    thread.start()
    thread.join()
    time.sleep(0.3)
    with made.pop() as engines:
        assert engines.call("echo", 1) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["constructor", "call"])
def test_ctrl_c_gives_one_keyboard_interrupt(phase):
    script = f"""
        import os, time, safeproc, probes
        def stay(now):
            if now == {phase!r}:
                print("there")
                time.sleep(600)
        with safeproc.launch(probes.Probe, (stay, "constructor"), world_size=2) as engines:
            engines.call("run", stay, "call")
    """
    with started(python(script)) as owner:
        arrivals = (line for line in owner.stdout if "there" in line)
        assert next(arrivals) != next(arrivals)
        family = psutil.Process(owner.pid).children(recursive=True)
        os.killpg(owner.pid, signal.SIGINT)  # as a terminal does
        errors = owner.communicate(timeout=60)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert all(is_gone(process.pid) for process in family)


def test_ctrl_c_while_the_ranks_are_being_made_leaves_nothing(monkeypatch):
    def interrupted_pipe(pipe=os.pipe):
        ends = pipe()
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return ends

    monkeypatch.setattr(os, "pipe", interrupted_pipe)
    with pytest.raises(KeyboardInterrupt):
        safeproc.launch(Probe, start_method="template")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_exit_is_quiet_while_a_large_result_is_held():
    script = """
        import os, torch, safeproc
        from probes import Probe
        os.held = safeproc.launch(Probe).call("echo", torch.ones(1 << 20))  # torn down late
    """
    assert run_command(python(script)).stderr == ""


def test_close_finishes_the_calls_and_lets_the_engine_clean_up(runtime, tmp_path):
    class Tidy(Probe):
        def close(self):
            (tmp_path / "log").write_text(repr(self.log[-2:]))

    engines = safeproc.launch(Tidy, runtime=runtime)
    stream = engines.stream("count")
    next(stream)
    future = engines.submit("note", "last")
    engines.close(timeout=60)
    assert future.result() == ["last"] and (tmp_path / "log").read_text() == "['last', 'closed']"
    assert is_gone(engines.pids[0]) and engines[0].health().state == "closed"
    engines.close()
    with pytest.raises(safeproc.SafeprocError, match="closed"):
        engines.call("echo")


def test_close_lets_another_threads_call_decode_its_result(runtime):
    with safeproc.launch(Probe, runtime=runtime) as engines, ThreadPoolExecutor() as pool:
        SlowToDecode.begun.clear()
        result = pool.submit(engines[0].call, "run", SlowToDecode)
        assert SlowToDecode.begun.wait(60)
        engines.close(timeout=None)
        assert result.result() == "decoded"


@contextlib.contextmanager
def signal_during(owner, name, handler):
    """The handler runs in the main thread, as that enters `owner.name` for the first time."""

    def signal_first(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            patch.undo()
            signal.raise_signal(signal.SIGUSR1)
        return usual(*args, **kwargs)

    usual, previous = getattr(owner, name), signal.signal(signal.SIGUSR1, lambda *_: handler())
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGUSR1, previous)
        patch.setattr(owner, name, signal_first)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("place", ["get", "wait"])
def test_a_signal_handler_closes_above_a_call(place, tmp_path):
    class Tidy(Probe):
        def close(self):
            (tmp_path / "tidied").touch()

    def handler():
        (tmp_path / "handled").touch()
        engines.close(timeout=None)
        assert is_gone(engines.pids[0])

    owner, way = (_Condition, "submit") if place == "wait" else (ThreadReceiver, "call")
    with safeproc.launch(Tidy) as engines, signal_during(owner, place, handler):
        result = getattr(engines, way)("run", wait_for_file, tmp_path / "handled")
        assert (result if way == "call" else result.result()) == [None]
    assert (tmp_path / "tidied").exists()


@pytest.mark.parametrize(("owner", "place"), [(Driver, "store"), (Arena, "_reserve")])
def test_a_signal_handler_may_call_above_a_half_sent_call(owner, place):
    def handler():
        assert engines[0].call("run", torch.sum, large * 2) == 2 * len(large)

    large = torch.ones(1 << 18)
    with safeproc.launch(Probe) as engines, signal_during(owner, place, handler):
        assert engines[0].call("run", torch.sum, large) == len(large)


@pytest.mark.slow
def test_interrupts_at_any_moment_leave_the_ranks_in_step():
    script = """
        import contextlib, random, signal, torch, safeproc, probes
        chance, large = random.Random(0), torch.ones(1 << 14)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ways = [
            lambda n: engines.call("note", n),
            lambda n: engines.submit("note", n).result(),
            lambda n: engines.call("echo", large),
            lambda n: list(engines.stream("count_to", 3)),
        ]
        with safeproc.launch(probes.Probe, world_size=2) as engines:
            for n in range(400):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 2e-3))
                    for _ in range(50):  # a finalizer may swallow the interrupt
                        ways[n % 4](n)
                    signal.setitimer(signal.ITIMER_REAL, 0)
            first, second = engines.options(timeout=60).call("take_log")
            stats = engines.stats()
        print(first == second, len(first) > 50, stats.calls_waiting, stats.bytes_waiting)
    """
    assert run_script(script) == "True True 0 0\n"


@pytest.mark.slow
def test_the_script_waits_for_a_close_that_sigterm_began():
    script = """
        import os, signal, sys, time, safeproc
        class Engine:
            def work(self, owner):
                os.kill(owner, signal.SIGTERM)
                time.sleep(0.2)
            def close(self):
                print("cleaned up")
        engines = safeproc.launch(Engine)
        signal.signal(signal.SIGTERM, lambda *_: (engines.close(), sys.exit()))
        engines.call("work", os.getpid())
    """
    assert run_script(script) == "[rank 0] cleaned up\n"


def test_a_later_close_cuts_short_the_wait_for_a_ranks_threads():
    with safeproc.launch(Probe) as engines, ThreadPoolExecutor() as pool:
        engines.call("run", lambda: threading.Timer(600, int).start())
        patient = pool.submit(engines.close, None)
        wait_until(lambda: "no stack" in engines._client.driver.ranks.stacks([0])[0])
        engines.close(timeout=0)
        assert is_gone(engines.pids[0]) and patient.result() is None


@pytest.mark.parametrize("fault", ["segfault", "clean exit"])
def test_a_death_during_close_fails_its_calls_by_name(fault, tmp_path, caplog):
    def die():
        wait_for_file(tmp_path / "closing")
        os._exit(0) if fault == "clean exit" else strike(fault)

    def release():
        wait_until(lambda: engines[0].health().state == "closed")
        (tmp_path / "closing").touch()

    with safeproc.launch(Probe, world_size=2) as engines, ThreadPoolExecutor() as pool:
        futures = [engines[1].submit("run", die), engines.submit("echo"), engines[0].submit("echo")]
        pool.submit(release)
        engines.close(timeout=None)
    assert [future.exception().rank for future in futures[:2]] == [1, 1]
    assert futures[2].result() is None and str(futures[0].exception()) in caplog.text


def test_close_in_a_callback_waits_for_the_ranks():
    engines, gone = safeproc.launch(Probe), Future()
    future = engines.submit("run", time.sleep, 0.1)
    future.add_done_callback(lambda _: (engines.close(), gone.set_result(is_gone(engines.pids[0]))))
    assert gone.result(60)


def test_close_escalates_and_spares_other_processes(tmp_path, caplog):
    def resist():
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "asked").touch())

    with subprocess.Popen(["sleep", "600"]) as bystander, safeproc.launch(Probe) as neighbour:
        try:
            engines = safeproc.launch(Probe, (resist,))
            future = engines.submit("run", strike, "loop")
            engines.close(timeout=0.1)
            assert (tmp_path / "asked").exists() and is_gone(engines.pids[0])
            assert "closed" in str(future.exception()) and "[0] of Probe had no time" in caplog.text
            assert bystander.poll() is None and neighbour.call("echo", 1) == [1]
        finally:
            bystander.kill()


def test_a_clean_up_that_had_no_time_is_not_blamed(caplog):
    safeproc.launch(Faulty, ("close", "loop")).close(timeout=0.05)
    assert "had no time" in caplog.text


def test_engines_close_with_their_last_handle_or_future():
    engines = safeproc.launch(Probe)
    pid, rank = engines.pids[0], engines[0]
    del engines
    future = rank.submit("run", lambda: time.sleep(0.2) or "done")
    del rank
    assert future.result() == "done"
    wait_until(lambda: gc.collect() * 0 or is_gone(pid))


@pytest.mark.slow
def test_the_end_of_the_script_closes_the_engines():
    script = """
        import safeproc
        class Engine:
            def close(self):
                print("cleaned up")
                raise OSError("not saved")
        engines = safeproc.launch(Engine)
    """
    result = run_command(python(script))
    assert result.stdout == "[rank 0] cleaned up\n"
    assert result.stderr.startswith("rank 0 failed in close: OSError: not saved")


@pytest.mark.parametrize("method", ["fork", "template"])
def test_close_waits_for_a_ranks_threads(method, tmp_path):
    with safeproc.launch(Probe, start_method=method) as engines:
        engines.call("run", lambda: threading.Timer(0.3, (tmp_path / "saved").touch).start())
        engines.close(timeout=60)
    assert (tmp_path / "saved").exists()


def test_results_outlive_the_engines():
    with safeproc.launch(Probe) as engines:
        result = engines[0].call("run", torch.ones, 1 << 20)
    assert result.add_(1).sum() == 2 << 20


@pytest.mark.slow
def test_a_fork_of_the_owner_neither_uses_nor_closes_the_engines():
    script = """
        import os, sys, safeproc, probes
        with safeproc.launch(probes.Probe) as engines:
            if os.fork() == 0:
                try:
                    engines.call("echo")
                except safeproc.SafeprocError as error:
                    print(error)
                sys.exit()
            os.wait()
            print(engines.call("echo", 1))
    """
    assert run_script(script) == "these engines belong to the process that launched them\n[1]\n"


def test_a_local_rank_has_no_socket():
    with safeproc.launch(Probe) as engines:
        engines.call("echo")
        assert psutil.Process(engines.pids[0]).net_connections("all") == []


def test_a_second_user_cannot_open_the_pipes_or_the_memory(two_users):
    def opens(path):
        with contextlib.suppress(PermissionError):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            return True
        return False

    def work(*_):
        as_owner = all(map(opens, paths))
        assert become_another_user()
        return as_owner, any(map(opens, paths))

    with safeproc.launch(Probe) as engines:
        paths = glob.glob(f"/proc/{engines.pids[0]}/fd/*")
        paths = [path for path in paths if re.search("pipe:|memfd:", os.readlink(path))]
        assert paths and run_ranks(work, 1, init=False) == [(True, False)]
