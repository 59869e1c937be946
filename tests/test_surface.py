"""The public names and their signatures. A released one never changes; new ones may be added."""

import dataclasses
import importlib
import inspect
import pathlib
import re

import safeproc

from harness import run_script

MODULES = ["", ".broadcast", ".codec", ".ray", ".rng", ".tensors", ".zmq"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + signature(thing)
        return
    bases = [base.__name__ for base in thing.__bases__ if base is not object]
    yield f"class {name}({', '.join(bases)})"
    if issubclass(thing, Exception) and "__init__" in vars(thing):
        yield f"{name}.__init__{signature(thing.__init__)}"
    fields = (
        [field.name for field in dataclasses.fields(thing)]
        if "__match_args__" in vars(thing)
        else []
    )
    for member in dict.fromkeys([*fields, *vars(thing)]):
        value = getattr(thing, member, None)
        if not member.startswith("_"):
            yield f"{name}.{member}" + (signature(value) if inspect.isfunction(value) else "")


def surface():
    for module in (importlib.import_module(f"safeproc{name}") for name in MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_surface_is_the_pinned_one():
    assert (
        list(surface()) == pathlib.Path(__file__).with_name("surface.txt").read_text().splitlines()
    )


def test_no_other_module_looks_public():
    root = pathlib.Path(safeproc.__file__).parent
    names = {str(path.relative_to(root)) for path in root.rglob("*.py")}
    public = {name for name in names if not re.search(r"(^|/)_", name)}
    assert public == {"cli.py", "errors.py", "worker.py", "zmq.py"}


def test_importing_loads_no_torch_starts_no_thread_and_changes_nothing():
    script = """
        import os, signal, sys
        def state():
            handlers = list(map(signal.getsignal, signal.valid_signals()))
            return dict(os.environ), handlers, os.listdir("/proc/self/task"), list(sys.path)
        before = state()
        import safeproc, safeproc.ray
        print(state() == before, "torch" in sys.modules)
    """
    assert run_script(script) == "True False\n"
