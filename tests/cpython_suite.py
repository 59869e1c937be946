"""CPython's own tests of multiprocessing, on the template: `make test-cpython`."""

import multiprocessing
import unittest

from test import _test_multiprocessing as cpython

import safeproc

FROM_CONTEXT = (
    *("Process", "Pipe", "Queue", "JoinableQueue", "Pool", "Value", "Array", "RawValue"),
    *(
        "RawArray",
        "Lock",
        "RLock",
        "Semaphore",
        "BoundedSemaphore",
        "Condition",
        "Event",
        "Barrier",
    ),
)
DIFFERENT = {
    "test_parent_process": "a child does not outlive its parent",
}


def load_tests(loader, *_):
    context, suite = safeproc.get_context("template"), unittest.TestSuite()
    multiprocessing.set_start_method("spawn", force=True)  # for what the tests make without it
    for name in FROM_CONTEXT:
        setattr(cpython.ProcessesMixin, name, staticmethod(getattr(context, name)))
    cpython.ManagerMixin.Process, multiprocessing.Manager = context.Process, context.Manager
    for case in CASES:
        for name in DIFFERENT.keys() & dir(case):
            setattr(case, name, unittest.skip(DIFFERENT[name])(lambda _: None))
        suite.addTests(loader.loadTestsFromTestCase(case))
    return suite


CASES = [
    type(f"{name}_{mixin.TYPE}", (base, mixin, unittest.TestCase), {})
    for mixin in (cpython.ProcessesMixin, cpython.ManagerMixin)
    for name, base in vars(cpython).items()
    if name.startswith("_Test") and mixin.TYPE in getattr(base, "ALLOWED_TYPES", ())
]
globals().update({case.__name__: case for case in CASES})  # children find them by name
