import json
import os
import sys

import pytest
import torch

from harness import run_command


def doctor(*arguments, **options):
    return run_command([sys.executable, "-m", "safeproc", "doctor", *arguments], **options)


@pytest.mark.slow
def test_the_report():
    report = json.loads(doctor("--json").stdout)
    assert (report["plain_fork"], report["guarded_fork"]) == ("hangs", "works")
    assert report["torch"] == torch.__version__ and "gloo" in report["backends"]
    assert report["cpus"]["machine"] == os.cpu_count() >= report["cpus"]["usable"]
    assert os.path.exists(report["openmp"][0]["library"])
    assert (report["devices"][0], report["shared_memory"]["memfd"]) == ("cpu", "works")


@pytest.mark.slow
def test_the_hazards_of_an_import(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import threading, time\nprint('not JSON')\n"
        "threading.Thread(target=time.sleep, args=(600,), name='metrics').start()"
    )
    (tmp_path / "quiet.py").touch()
    report = json.loads(doctor("--json", "--import", "noisy", cwd=tmp_path).stdout)
    assert [(h["kind"], "metrics" in h["detail"]) for h in report["hazards"]] == [("threads", True)]
    assert report["auto_start_method"] == "template"
    text = doctor("--import", "quiet", cwd=tmp_path).stdout
    assert " ".join(text.split()) == "module quiet hazards none auto start method fork"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "cause"), [("a; print(1)", "No module named 'a; print(1)'"), ("crash", "SIGSEGV")]
)
def test_an_import_that_fails(module, cause, tmp_path):
    (tmp_path / "crash.py").write_text("import ctypes; ctypes.string_at(0)")
    result = doctor("--import", module, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr


@pytest.mark.slow
def test_the_self_test():
    text = doctor("--self-test").stdout
    assert text.count("| passed |") == 6 and "FAILED" not in text and "- rank 1: " in text


@pytest.mark.slow
def test_a_self_test_that_fails_says_why():
    result = doctor("--self-test", "--json", env={"GLOO_SOCKET_IFNAME": "none0"}, check=False)
    [check] = json.loads(result.stdout)["checks"]
    assert (result.returncode, check["passed"]) == (1, False) and "none0" in check["error"]
