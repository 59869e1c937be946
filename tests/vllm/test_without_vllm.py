import argparse
import sys

import pytest

from safeproc import _vllm_plugin

from harness import python, run_command


@pytest.mark.parametrize("version", ["0.34.2", "0.350.0", "0.36.0rc1"])
def test_another_version_is_named(version, tmp_path):
    (info := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    error = run_command(python("import safeproc.vllm"), cwd=tmp_path, check=False).stderr
    assert f"works with vLLM 0.35.x, and this is vLLM {version}" in error


def test_the_package_and_its_plugin_import_no_vllm():
    source = "import sys, safeproc._vllm_plugin; print({'vllm', 'torch'} & set(sys.modules))"
    assert run_command(python(source)).stdout == "set()\n"


@pytest.mark.parametrize("joint", [" ", "="])
@pytest.mark.parametrize("name", ["safeproc.vllm.Executor", "safeproc.vllm.RayExecutor", "a.B"])
def test_the_plugin_marks_only_safeprocs_executors(name, joint, monkeypatch):
    parser = argparse.ArgumentParser()
    parser.add_argument("--distributed-executor-backend", type=str)
    parser.add_argument("--other")
    words = f"vllm --distributed-executor-backend{joint}{name} --other={name}"
    monkeypatch.setattr(sys, "argv", words.split())
    _vllm_plugin.register()
    parsed = parser.parse_args()
    assert parsed.distributed_executor_backend == parsed.other == name
    assert hasattr(parsed.distributed_executor_backend, "supports_pp") == (name != "a.B")
