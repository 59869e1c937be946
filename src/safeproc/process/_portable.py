"""Reducers for what pickles without complaint, and then fails to load in another process.

Stored frames name this module, its functions and their arguments: never move or change them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import operator
import os
import pathlib
import pickle
import sys
import types
from typing import Any

import cloudpickle

# Hugging Face's libraries add the folder of these to sys.path when they first load a model's code.
_LATE_PACKAGES = ("transformers_modules", "diffusers_modules", "datasets_modules")


def reduce_portably(obj: Any) -> Any:
    if isinstance(obj, BaseException):
        return _reduce_exception(obj)
    if type(obj) is types.FunctionType or isinstance(obj, type):
        return _reduce_definition(obj)
    return NotImplemented


def _reduce_exception(error: BaseException) -> Any:
    """pickle calls the class with `args`, which a constructor of its own may not expect."""
    kind = type(error)

    def is_its_own(*names: str) -> bool:
        return any(isinstance(getattr(kind, name), types.FunctionType) for name in names)

    if is_its_own("__reduce__", "__reduce_ex__") or not is_its_own("__init__", "__new__"):
        return NotImplemented
    state = dict(*error.__reduce__()[2:3])
    for base in kind.__mro__:
        for name, slot in vars(base).items():
            # These are the fields of built-in exceptions too, such as errno.
            if type(slot) is types.MemberDescriptorType and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    if (value := slot.__get__(error)) is not None or base.__module__ != "builtins":
                        state[name] = value
    if isinstance(error, AttributeError):
        state.pop("obj", None)  # pickle leaves it out as well, since it may be a whole model
    return _exception, (kind, error.args), state, None, None, _exception_state


def _exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    new = next(b.__new__ for b in kind.__mro__ if not isinstance(b.__new__, types.FunctionType))
    error: BaseException = new(kind, *args)
    object.__setattr__(error, "args", args)  # a frozen dataclass refuses the plain way
    return error


def _exception_state(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        with contextlib.suppress(AttributeError):  # it is read-only, and follows from `args`
            object.__setattr__(error, name, value)


def _reduce_definition(definition: Any) -> Any:
    module, name = str(definition.__module__), definition.__qualname__
    if module not in sys.modules or not (path := _hidden_file(module)):
        return NotImplemented
    by_value = cloudpickle.list_registry_pickle_by_value()
    if not any(f"{module}.".startswith(f"{each}.") for each in by_value):
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(sys.modules[module]) is definition:
                return _definition, (module, name, path)
    return NotImplemented


@functools.cache
def _hidden_file(module: str) -> str | None:
    """Where a module was loaded from, if another process may not find it by its name."""
    path, package = getattr(sys.modules[module], "__file__", None), module.partition(".")[0]
    if not isinstance(path, str) or package in ("__main__", "__mp_main__"):
        return None
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    is_found = package not in _LATE_PACKAGES and any(f.find_spec(package, None) for f in finders)
    return None if is_found else os.path.abspath(path)


def _definition(module: str, name: str, path: str) -> Any:
    if module not in sys.modules:
        importlib.invalidate_caches()  # its file may be seconds old
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            _import_from(module, pathlib.Path(path))
    return operator.attrgetter(name)(importlib.import_module(module))


def _import_from(module: str, path: pathlib.Path) -> None:
    """By way of its top package where that is on disk, so that relative imports work."""
    if not path.exists():
        raise pickle.UnpicklingError(
            f"{module} came from {path}, which is not on this machine; load the same code here "
            "first, for instance in launch's initializer"
        )
    package, depth = module.partition(".")[0], module.count(".") - (path.stem != "__init__")
    top = path.parents[depth] if 0 <= depth < len(path.parents) else path
    if top.name == package and (top / "__init__.py").exists():
        module, path = package, top / "__init__.py"
    spec: Any = importlib.util.spec_from_file_location(module, path)
    sys.modules[module] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[module])
    except BaseException:
        del sys.modules[module]
        raise
