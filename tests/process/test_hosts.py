"""Hosts that hide /proc, limit resources, embed Python or sandbox it; and keepers that die."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

import safeproc

from harness import is_gone, python, run_command, run_script, wait_until
from probes import Probe

OWN_PIDS = ["unshare", "--pid", "--kill-child"]
MOUNT = ["sh", "-c", 'mount -t $0 && exec "$@"']
HOSTS = {
    "no /proc": ["unshare", "--mount", *MOUNT, "tmpfs none /proc"],
    "another's /proc": [*OWN_PIDS, "--mount-proc", *OWN_PIDS],
    "hidden processes": [*OWN_PIDS, "--mount", *MOUNT, "proc -o hidepid=2 proc /proc"],
    "gVisor": ["runsc", "--root={}/state", "--network=none", "--ignore-cgroups", "do"],
}
WHOLE_LIFE = """
    import os, select, signal, subprocess, sys, pytest, torch, safeproc, probes

    def share():
        return safeproc.broadcast.broadcast_object(torch.ones(1 << 18)).sum().item()

    def start_program(fifo):
        subprocess.Popen(["sleep", "60"], stdout=open(fifo, "w"))

    def life(method):
        with safeproc.launch(probes.Probe, world_size=2, start_method=method, cpus="auto") as both:
            assert both.options(timeout=30).call("run", share) == [1 << 18] * 2
            assert both.call("run", select.select, [], [], [], 1.5)  # the keepers shrink meanwhile
            os.mkfifo(fifo := f"{sys.argv[2]}/{method}{os.getuid()}")
            reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
            both[0].call("run", start_program, fifo)
            with pytest.raises(safeproc.DeadlineError, match="in hold_the_gil"):
                both[1].options(timeout=0.2).call("run", probes.hold_the_gil)
            both.close(0)
        assert os.read(reader, 1) == b"", "the rank's program lives on"

    life("fork")
    if sys.argv[1] == "hidden processes":
        os.setgroups([]), os.setgid(65534), os.setuid(65534)
        life("fork")
    else:
        life("template")
    print("done")
"""


def prefix_for(host, folder):
    prefix = [part.format(folder) for part in HOSTS[host]]
    if not shutil.which(prefix[0]) or run_command([*prefix, "true"], check=False).returncode:
        pytest.skip(f"needs root and {prefix[0]}")
    return prefix


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_an_engines_whole_life(host, tmp_path):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        command = [*prefix_for(host, tmp_path), *python(WHOLE_LIFE), host, folder]
        assert run_command(command).stdout == "done\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "lacks"),
    [("no /proc", "/proc"), ("another's /proc", "pid namespace"), ("gVisor", "subreapers")],
)
def test_the_doctor_names_what_is_missing(host, lacks, tmp_path):
    command = [*prefix_for(host, tmp_path), sys.executable, "-m", "safeproc", "doctor", "--json"]
    report = json.loads(run_command(command).stdout)
    assert any(lacks in each["feature"] and each["cost"] for each in report["missing"])


@pytest.mark.slow
def test_an_owner_that_leads_its_session_does_not_freeze_gvisor(tmp_path):
    script = """
        import os, time, safeproc
        os.setsid()
        for method in ("fork", "template"):
            (child := safeproc.get_context(method).Process(target=time.sleep, args=[0.5])).start()
            child.join()
            print(child.exitcode)
    """
    below_a_shell = ["sh", "-c", '"$@"; exit', "sh"]  # since a group's leader cannot call setsid
    command = [*prefix_for("gVisor", tmp_path), *below_a_shell, *python(script)]
    assert run_command(command).stdout == "0\n0\n"


@pytest.mark.parametrize("method", ["fork", "template"])
def test_a_killed_keeper_leaves_no_descendant(method):
    def start_three():
        programs = [subprocess.Popen(["sleep", "60"], start_new_session=own) for own in (0, 1)]
        os.kept = programs
        if not (fork := os.fork()):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.pause()
        return [fork, *(program.pid for program in programs)]

    with safeproc.launch(Probe, start_method=method) as engines:
        pids = engines[0].call("run", start_three)
        psutil.Process(engines.pids[0]).parent().kill()
        with pytest.raises(safeproc.WorkerDiedError):
            engines.call("run", signal.pause)
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
def test_a_keeper_shrinks_to_a_bare_interpreter_and_still_works():
    with safeproc.launch(Probe, start_method="fork") as engines:
        keeper = psutil.Process(engines.pids[0]).parent()
        wait_until(lambda: keeper.memory_info().rss < 30 << 20)
        with pytest.raises(safeproc.WorkerDiedError, match="exited with code 5"):
            engines.call("run", os._exit, 5)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["NOFILE", "NPROC"])
def test_a_launch_at_a_limit_works_or_raises(limit, request):
    if limit == "NPROC":
        request.getfixturevalue("two_users")
    script = f"""
        import os, resource, signal, psutil, safeproc, probes
        safeproc.launch(probes.Probe).close()
        codes = set()
        for spare in range(0, 60, 2) if {limit == "NOFILE"} else range(1, 14):
            if not (pid := os.fork()):
                signal.alarm(30)
                used = psutil.Process().num_fds() if {limit == "NOFILE"} else 0
                used or os.setuid(54321)  # root has no such limit
                resource.setrlimit(resource.RLIMIT_{limit}, (used + spare,) * 2)
                try:
                    safeproc.launch(probes.Probe, start_method="fork", start_timeout=10).close()
                except Exception:
                    os._exit(1)
                os._exit(0)
            codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        print(sorted(codes))
    """
    assert run_script(script) == "[0, 1]\n"


@pytest.mark.slow
def test_the_guard_works_with_no_descriptor_to_spare():
    script = """
        import os, resource, signal, safeproc, torch
        safeproc.install_fork_guard()
        torch.set_num_threads(2)
        torch.ones(1 << 21).bfloat16()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        if not (pid := os.fork()):
            signal.alarm(20)
            torch.ones(1 << 21).bfloat16()
            os._exit(torch.get_num_threads())
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    result = run_command(python(script))
    assert (result.stdout, result.stderr) == ("2\n", "")


def test_closing_descriptors_does_not_count_up_to_a_huge_limit(monkeypatch):
    ranges = []
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 30)
    monkeypatch.setattr(os, "closerange", lambda *ends: ranges.append(range(*ends)))
    with open(os.devnull) as last:
        safeproc.process._proc.close_descriptors(keep={0, 2})
        closed = {fd for each in ranges for fd in each[:100_000]}
        assert {1, last.fileno()} <= closed and not {0, 2} & closed and len(closed) < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["server", "python"])
def test_an_executable_that_is_no_python(name, tmp_path):
    (host := tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
    host.chmod(0o755)
    script = f"""
        import sys, safeproc, probes
        sys.executable = {str(host)!r}
        try:
            print(safeproc.launch(probes.Probe, start_method="template").call("echo", "worked"))
        except safeproc.WorkerDiedError as error:
            print(error)
    """
    assert ("worked" if name == "server" else f"sys.executable ({host})") in run_script(script)


@pytest.mark.slow
def test_a_healthy_child_lives_on_in_an_emulator():
    if not (qemu := shutil.which(f"qemu-{os.uname().machine}-static")):
        pytest.skip("needs qemu-user-static")
    script = """
        import safeproc, time
        for _ in range(3):
            (child := safeproc.get_context("fork").Process(target=time.sleep, args=[0.6])).start()
            child.join()
            print(child.exitcode)
    """
    assert run_command([qemu, *python(script)]).stdout == "0\n" * 3
