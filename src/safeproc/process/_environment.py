"""Environment variables for a child, and which of them come too late once its imports are done."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

Changes = Mapping[str, "str | None"]  # None unsets

# The loader, the interpreter and native libraries read these, where no lookup can be seen.
_READ_AT_START = (
    *("LD_", "PYTHON", "MALLOC_", "GLIBC_", "TORCH", "PYTORCH", "ATEN_", "NPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_"),
)


def read_at_start(name: str) -> bool:
    return name.startswith(_READ_AT_START)


def environment_with(changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def update_environment(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class Lookups:
    """Notes the variables that Python code looks up inside its `with` blocks."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.listed = False  # some code went through them all

    def __enter__(self) -> None:
        lookups = self
        self._usual: Any = type(os.environ)

        class Noting(self._usual):  # type: ignore[name-defined,misc]
            def __getitem__(self, name: str) -> Any:
                lookups.names.add(name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                lookups.listed = True
                return super().__iter__()  # type: ignore[no-any-return]

        # Modules hold references to this very object, so it cannot be replaced.
        os.environ.__class__ = Noting

    def __exit__(self, *_: object) -> None:
        os.environ.__class__ = self._usual

    def may_have_read(self, name: str) -> bool:
        return self.listed or name in self.names or read_at_start(name)
