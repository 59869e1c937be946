"""An atheris target for `decode(allow_pickle=False)`. `make fuzz` runs it; libFuzzer's flags work.

An input is a list of frames, joined by a separator. It must be refused with a ValueError, or give
an object that encodes and decodes to the same. A crash, a warning or a large allocation fails.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import msgspec
import numpy as np
from codec import kinds

with atheris.instrument_imports(include=["safeproc"]):
    from safeproc.codec import decode, encode

SEPARATOR = b"\xfe\xfd"


def frames_of(data):
    """The lengths in the header are filled in for most inputs, or few would get past it."""
    if data.startswith(b"SPRC"):
        return data.split(SEPARATOR)
    letters, values, blobs, *buffers = data.split(SEPARATOR) + [b""] * (2 - data.count(SEPARATOR))
    lengths = b"".join(len(part).to_bytes(8, "little") for part in (letters, values))
    return [b"SPRC\x01D" + lengths + letters + values + blobs, *buffers]


def check(data):
    try:
        result = decode(frames_of(data), allow_pickle=False)
    except ValueError:
        return
    again = decode(encode(result, allow_pickle=False), allow_pickle=False)
    assert type(again) is type(result)
    if not has_set(data):  # members such as NaN and tensors are equal only to themselves
        kinds.assert_same(again, result)


def has_set(data):
    first = frames_of(data)[0]
    return bool({*b"sf"} & {*first[22 : 22 + int.from_bytes(first[6:14], "little")]})


def seeds():
    sample = Path(__file__).parent / "codec/samples/plain_v1.msgpack"
    parts = decode(msgspec.msgpack.decode(sample.read_bytes()), allow_pickle=False)
    arrays = [*kinds.arrays().values(), *kinds.ml_arrays().values()]
    scalars = [array.flat[0] for array in arrays if array.size]
    keyed = dict.fromkeys(s for s in scalars if isinstance(s, np.number | np.datetime64 | str))
    for thing in [*parts.values(), *kinds.tensors().values(), *arrays, *scalars, keyed]:
        try:
            first, *buffers = map(bytes, encode(thing, allow_pickle=False))
        except TypeError:
            continue
        yield SEPARATOR.join([first, *buffers])
        values = 22 + int.from_bytes(first[6:14], "little")
        blobs = values + int.from_bytes(first[14:22], "little")
        yield SEPARATOR.join([first[22:values], first[values:blobs], first[blobs:], *buffers])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        warnings.simplefilter("error")
        limits = ["-max_len=2048", "-malloc_limit_mb=64", "-timeout=10"]
        atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], corpus], check)
        atheris.Fuzz()
