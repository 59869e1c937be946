"""Frames that earlier releases wrote must still open.

Never write over a sample. `PYTHONPATH=tests python tests/codec/test_samples.py` adds the missing
ones; run it on Python 3.10 with the oldest numpy, whose pickles the newer ones read.
"""

import collections
import inspect
import pickle
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from codec.kinds import Box, Tagged, Wrapper, assert_same, having, no_notices, ramp

from safeproc.codec import _rebuild, decode, encode
from safeproc.process import _by_value

FOLDER = Path(__file__).with_name("samples")


def plain():
    scalars = [None, True, -1, 2**70, 0.5, 1j, "a", "é", b"b", bytearray(b"c"), np.int16(3)]
    return {
        "scalars": scalars,
        "containers": ({1}, frozenset([2]), collections.OrderedDict(a=1), torch.Size([2, 3])),
        "a dtype": torch.bfloat16,
        "tensors": [ramp(2, 3).to(torch.float8_e4m3fn), torch.nn.Parameter(ramp(2)), ramp(2)[:0]],
        "arrays": [np.arange(4, dtype=">i2").reshape(2, 2), np.array(["2024"], "M8[s]")],
    }


@no_notices()
def pickled():
    return plain() | {
        "views": [ramp(2, 3).T, ramp(2).expand(2, 2), np.broadcast_to(np.arange(2), (2, 2))],
        "subclasses": [having(ramp(2).as_subclass(Tagged), tag=1), Box(Wrapper(ramp(2)))],
        "with holes": [ramp(2, 2).to_sparse(), ramp(2, 2).to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(ramp(3), 0.5, 1, torch.qint8),
        "ragged": torch.nested.nested_tensor([ramp(1), ramp(2)]),
        "masked": np.ma.masked_array([1, 2], [True, False], fill_value=9),
    }


def mkldnn():
    return ramp(2, 2).to_mkldnn()


def generator():
    return torch.Generator().manual_seed(5)


def definition():
    """As if a script had sent its own class, which could not be copied."""

    class Reference:
        def __reduce__(self):
            return _rebuild.main_definition, ("Request", None)

    return Reference()


def cached():
    """As a script's cached function goes, but around one whose code need not be stored."""

    class Reference:
        def __reduce__(self):
            return _by_value._cached, (abs, {"maxsize": 3, "typed": False})

    return Reference()


def rank_bound():
    """As a DTensor's mesh goes, but of a class whose state does not change with torch."""

    class Reference:
        def __reduce__(self):
            return _rebuild.rank_bound, (Box, 3), {"content": 5}

    return Reference()


def dense():
    """A pickle that takes its rebuild function from the memo."""
    return {"tensors": [ramp(3), ramp(2, 3)], "text": ["again"] * 2}


def code_of_python_310():
    return eval("lambda x: x + 1", {})


def opened(name):
    frames = msgspec.msgpack.decode((FOLDER / f"{name}_v1.msgpack").read_bytes())
    return decode(frames, allow_pickle=name != "plain")


@pytest.mark.parametrize("make", [plain, pickled, mkldnn, dense])
def test_a_sample_opens(make):
    if make is mkldnn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no mkldnn")
    assert_same(opened(make.__name__), make())


def test_a_generator_goes_on_where_it_was():
    assert_same(torch.rand(3, generator=opened("generator")), torch.rand(3, generator=generator()))


def test_a_definition_is_found_by_name(monkeypatch):
    ours = type("Request", (), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Request", ours, raising=False)
    assert opened("definition") is ours


def test_a_cached_function_is_cached_again():
    function = opened("cached")
    assert [function(-2), function(-2)] == [2, 2] and function.cache_info() == (1, 1, 3, 1)


def test_what_belongs_to_a_rank_opens_outside_any_group():
    assert opened("rank_bound").content == 5


def test_code_opens_only_on_the_python_that_compiled_it():
    if sys.version_info[:2] == (3, 10):
        assert opened("code_of_python_310")(1) == 2
    else:
        with pytest.raises(pickle.UnpicklingError, match="code for cpython-310, and this process"):
            opened("code_of_python_310")


@pytest.mark.parametrize(("module", "unnamed"), [(_rebuild, "_"), (_by_value, ())])
def test_the_samples_name_every_function_that_frames_can(module, unnamed):
    stored = b"".join(path.read_bytes() for path in FOLDER.iterdir())
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and not name.startswith(unnamed):
            assert b"\x8c%c%b\x94\x93" % (len(name), name.encode()) in stored, name


if __name__ == "__main__":
    makers = [plain, pickled, mkldnn, generator, definition, cached, code_of_python_310]
    for make in [*makers, rank_bound, dense]:
        if not (path := FOLDER / f"{make.__name__}_v1.msgpack").exists():
            path.write_bytes(msgspec.msgpack.encode(encode(make(), allow_pickle=make is not plain)))
