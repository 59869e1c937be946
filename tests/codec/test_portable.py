"""Exceptions with constructors of their own, and code that a receiver cannot import by name."""

import builtins
import dataclasses
import importlib.util
import json
import pickle
import subprocess
import sys
import threading

import pytest

import safeproc
from safeproc import codec

from harness import run_script
from probes import NeedsKeywords, Probe


class Formats(ValueError):
    def __init__(self, count):
        super().__init__(f"{count} too many")


class Missing(FileNotFoundError):
    __slots__ = ("tries",)

    def __init__(self, name, *, tries):
        super().__init__(2, "gone", name)
        self.tries = tries


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted(Exception):
    code: int
    lock: object


class BadAnswer(json.JSONDecodeError):
    def __init__(self, answer):
        super().__init__("bad answer", answer, 0)


class Built(KeyError):
    def __new__(cls, first, second):
        return super().__new__(cls)

    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize(
    "error",
    [
        NeedsKeywords("a", status=1),
        Formats(3),
        Missing("x", tries=2),
        Frozen(code=4),
        Built(1, 2),
        BadAnswer("{"),
        subprocess.CalledProcessError(returncode=1, cmd="ls"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_text_and_attributes(error):
    def facts(each):
        names = ("args", "__dict__", "tries", "errno", "filename")
        return type(each), str(each), [getattr(each, name, None) for name in names]

    assert facts(codec.decode(codec.encode(error))) == facts(error)
    try:
        plain = facts(pickle.loads(pickle.dumps(error)))
    except (TypeError, dataclasses.FrozenInstanceError):
        plain = None
    assert plain != facts(error)


def test_a_remote_exception_keeps_all_but_what_cannot_be_pickled():
    def fail():
        error = NeedsKeywords("a", status=503)
        error.lock = threading.Lock()
        raise error

    with safeproc.launch(Probe) as engines, pytest.raises(safeproc.RemoteError) as raised:
        engines.call("run", fail)
    cause = raised.value.__cause__
    assert (type(cause), cause.status) == (NeedsKeywords, 503) and "lock" in cause.lock


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it has no ExceptionGroup")
def test_that_holds_for_slots_and_for_a_groups_members():
    def fail():
        raise builtins.ExceptionGroup("all", [Slotted(7, threading.Lock())])

    with safeproc.launch(Probe) as engines, pytest.raises(safeproc.RemoteError) as raised:
        engines.call("run", fail)
    [member] = raised.value.__cause__.exceptions
    assert (type(member), member.code) == (Slotted, 7) and "lock" in member.lock


def test_a_module_whose_name_leads_to_another_file(tmp_path, monkeypatch):
    for folder in ("meant", "other"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a_model.py").write_text(f"def home(): return {folder!r}")
    monkeypatch.syspath_prepend(tmp_path / "other")
    spec = importlib.util.spec_from_file_location("a_model", tmp_path / "meant/a_model.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    with safeproc.launch(Probe, start_method="template") as engines:
        assert engines.call("run", module.home) == ["meant"]


def test_a_module_that_was_loaded_from_its_path(tmp_path, monkeypatch):
    (path := tmp_path / "file.py").write_text("class Plugin:\n    size = 3\n")
    with safeproc.launch(Probe, start_method="template") as engines:
        spec = importlib.util.spec_from_file_location("plugins_0.of-a-user", path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        [back] = engines.call("echo", module.Plugin())
    assert type(back) is module.Plugin
    frames = codec.encode(back)
    path.unlink()
    monkeypatch.delitem(sys.modules, spec.name)
    with pytest.raises(pickle.UnpicklingError, match="which is not on this machine"):
        codec.decode(frames)


@pytest.mark.slow
def test_a_models_own_code_reaches_ranks_that_are_running(tmp_path):
    (folder := tmp_path / "tiny-model").mkdir()
    config = {"model_type": "tiny", "width": 12, "auto_map": {"AutoConfig": "settings.Tiny"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "factors.py").write_text("FACTOR = 2\n")
    (folder / "settings.py").write_text(
        "from transformers import PretrainedConfig\nfrom .factors import FACTOR\n"
        "class Tiny(PretrainedConfig):\n    def doubled(self): return FACTOR * self.width\n"
    )
    script = f"""
        import safeproc, probes, transformers
        with safeproc.launch(probes.Probe) as engines:
            load = transformers.AutoConfig.from_pretrained
            config = load({str(folder)!r}, trust_remote_code=True)
            print(engines.call("run", config.doubled))
    """
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    assert run_script(script, env=env) == "[24]\n"
