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
from collections.abc import Callable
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
    reducer = _written_in(kind, "__reduce__", "__reduce_ex__")
    constructor = _written_in(kind, "__init__", "__new__")
    if constructor is None or (reducer and issubclass(reducer, constructor)):
        return NotImplemented
    if reducer and error.__reduce_ex__(5)[0] is not kind:
        return NotImplemented  # a base's reducer that does not call the constructor
    return _exception, (kind, error.args), _fields(error), None, None, _exception_state


def _written_in(kind: type, *names: str) -> type | None:
    """The nearest class that has one of these methods in Python."""
    for base in kind.__mro__:
        if any(n in vars(base) and type(getattr(base, n)) is types.FunctionType for n in names):
            return base
    return None


def copy_exception(error: BaseException, change: Callable[[Any], Any]) -> BaseException:
    copy = _exception(type(error), tuple(map(change, error.args)))
    _exception_state(copy, {name: change(value) for name, value in _fields(error).items()})
    return copy


def _fields(error: BaseException) -> dict[str, Any]:
    state = dict(vars(error))
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            # These are the fields of built-in exceptions too, such as errno.
            if type(slot) is types.MemberDescriptorType and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    if (value := slot.__get__(error)) is not None or base.__module__ != "builtins":
                        state[name] = value
    if isinstance(error, AttributeError):
        state.pop("obj", None)  # pickle leaves it out as well, since it may be a whole model
    return state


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
    is_found = package not in _LATE_PACKAGES and _find(package) and not _is_shadowed(module, path)
    return None if is_found else os.path.abspath(path)


def _find(name: str) -> Any:
    """What an import would find if the module were not loaded."""
    specs = (each.find_spec(name, None) for each in sys.meta_path if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


def _is_shadowed(module: str, path: str) -> bool:
    """Whether its name leads to another file, as `model` or `utils` easily does."""
    spec = None if "." in module else _find(module)
    if not (spec and spec.has_location and os.path.exists(path)):
        return False
    return bool(os.path.realpath(spec.origin) != os.path.realpath(path))


def _definition(module: str, name: str, path: str) -> Any:
    if module not in sys.modules:
        importlib.invalidate_caches()  # its file may be seconds old
        if _is_shadowed(module, path):
            _import_from(module, pathlib.Path(path))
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
