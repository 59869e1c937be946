"""The setup hook and runtime_env()."""

import ctypes
import json
import os
import sys
import textwrap
import threading
import time

import pytest

import safeproc
from safeproc.ray._resources import local_index

from harness import python, run_command, run_script, script_env

FIELD = "worker_process_setup_hook"


def test_the_hook_imports_no_torch_and_touches_no_device():
    script = """
        import faulthandler, os, sys, threading
        before = dict(os.environ)
        import safeproc.ray
        assert not faulthandler.is_enabled()
        safeproc.ray.setup_hook()
        assert faulthandler.is_enabled() and dict(os.environ) == before
        print({"torch", "numpy", "ray"} & set(sys.modules), threading.active_count())
    """
    assert run_script(script) == "set() 1\n"


def test_runtime_env_keeps_what_the_user_gave():
    given = {"env_vars": {"A": "1"}, "pip": ["x"], FIELD: " my.hook "}
    made = safeproc.ray.runtime_env(given)
    assert given == {"env_vars": {"A": "1"}, "pip": ["x"], FIELD: " my.hook "}
    assert (made[FIELD], made["pip"], made["env_vars"]["A"]) == (
        "safeproc.ray.setup_hook",
        ["x"],
        "1",
    )
    assert safeproc.ray.runtime_env(json.loads(json.dumps(made))) == made
    assert safeproc.ray.runtime_env() == {FIELD: "safeproc.ray.setup_hook"}
    for wrong in ("my.hook", {FIELD: 3}):
        with pytest.raises(TypeError, match=r"dict|dotted name"):
            safeproc.ray.runtime_env(wrong)


@pytest.mark.parametrize(
    ("assigned", "visible", "index"),
    [(5, "2,5,7", 1), ("5", "5", 0), ("GPU-b2", "GPU-a1, GPU-b2", 1), ("3", None, 3)],
)
def test_a_physical_id_becomes_a_local_index(assigned, visible, index):
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert local_index(assigned, environ) == index


def test_a_gpu_that_is_not_visible_is_named():
    with pytest.raises(ValueError, match="GPU 4, but this process has CUDA_VISIBLE_DEVICES=2,5"):
        local_index(4, {"CUDA_VISIBLE_DEVICES": "2,5"})


def test_without_ray_the_error_says_how_to_install_it():
    script = """
        import sys
        sys.modules["ray"] = None
        import safeproc
        for use in (lambda: safeproc.launch(dict, runtime="ray"), lambda: safeproc.ray.pack(1)):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    assert run_script(script).count('pip install ".[ray]"') == 2


@pytest.mark.parametrize("hooked", [True, False])
def test_a_crash_shows_every_thread_only_with_the_hook(ray, start_actor, hooked, tmp_path):
    report = tmp_path / "stderr"

    class Actor:
        def crash(self):
            def bystander():
                running.set()
                time.sleep(600)

            os.dup2(os.open(report, os.O_WRONLY | os.O_CREAT), 2)
            if hooked:
                safeproc.ray.setup_hook()  # the cluster of the tests has none
            running = threading.Event()
            threading.Thread(target=bystander, daemon=True).start()
            running.wait()
            ctypes.string_at(0)

    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(start_actor(Actor).crash.remote())
    assert " in crash" in report.read_text()
    assert (" in bystander" in report.read_text()) == hooked


# A plain actor with no mixin, so that whatever is safe here is the hook's doing.
DRIVER = textwrap.dedent("""
    import json, os, signal, sys, time

    class Actor:
        def __init__(self):
            self.torch_before = "torch" in sys.modules

        def look(self):
            names = "CUDA_VISIBLE_DEVICES", "USERS_HOOK_RAN", "MINE"
            return self.torch_before, *map(os.environ.get, names)

        def fork(self):
            import multiprocessing, torch
            torch.set_num_threads(2)
            cast = lambda: torch.ones(1 << 20).to(torch.bfloat16)
            cast()
            start = multiprocessing.get_context("fork").Process
            ready = multiprocessing.get_context("fork").Event()
            worker = start(target=cast)
            sleeper = start(target=lambda: ready.set() or time.sleep(600))
            worker.start(), sleeper.start()
            worker.join(60)
            ready.wait(60)
            sleeper.terminate(), sleeper.join()
            start(target=time.sleep, args=(600,)).start()  # it must not block the restart
            return worker.exitcode, sleeper.exitcode, os.getpid()

    def drive(ray):
        actors = [ray.remote(num_gpus=1, max_restarts=1)(Actor).remote() for _ in range(2)]
        looks = sorted(ray.get([actor.look.remote() for actor in actors]))
        *codes, pid = ray.get(actors[0].fork.remote())
        os.kill(pid, signal.SIGKILL)
        again = ray.get(actors[0].look.options(max_task_retries=-1).remote(), timeout=60)
        print("RESULT", json.dumps([looks, codes, again[2]]))
""")
EXPECTED = [[[False, "0", "yes", "kept"], [False, "1", "yes", "kept"]], [0, -15], "yes"]


def result_of(output):
    return json.loads(output.partition("RESULT")[2].splitlines()[0])


@pytest.mark.slow
@pytest.mark.usefixtures("ray_installed")
def test_with_ray_init_and_the_users_own_function():
    script = DRIVER + textwrap.dedent("""
        import safeproc
        from loopback_ray import local_ray
        mine = {
            "worker_process_setup_hook": lambda: os.environ.update(USERS_HOOK_RAN="yes"),
            "env_vars": {"MINE": "kept"},
        }
        with local_ray(num_cpus=2, num_gpus=2, runtime_env=safeproc.ray.runtime_env(mine)) as ray:
            drive(ray)
    """)
    assert result_of(run_script(script)) == EXPECTED


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_with_a_submitted_job_and_the_users_own_name(isolated, tmp_path):
    (tmp_path / "job.py").write_text(DRIVER + "import ray\nray.init(sys.argv[1])\ndrive(ray)\n")
    script = f"""
        import time, safeproc
        from loopback_ray import loopback_environment
        with loopback_environment():
            import ray
            from ray.job_submission import JobSubmissionClient
            started = ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=True)
            client = JobSubmissionClient("http://" + started.dashboard_url)
            mine = {{{FIELD!r}: "users_hook.mark", "env_vars": {{"MINE": "kept"}}}}
            address = started["gcs_address"]  # or Ray may find another cluster on this machine
            job = client.submit_job(
                entrypoint={f"{sys.executable} {tmp_path}/job.py "!r} + address,
                runtime_env=safeproc.ray.runtime_env(mine),
            )
            while not client.get_job_status(job).is_terminal():
                time.sleep(0.2)
            print(client.get_job_logs(job))
            ray.shutdown()
    """
    (tmp_path / "users_hook.py").write_text(
        "import os\ndef mark():\n    os.environ['USERS_HOOK_RAN'] = 'yes'"
    )
    path = script_env()["PYTHONPATH"] + f":{tmp_path}"
    output = run_command(isolated + python(script), env={"PYTHONPATH": path}, timeout=280).stdout
    assert result_of(output) == EXPECTED
