"""Classes and functions from `__main__`: the receiver's own of that name, or else a copy."""

import sys

import pytest

from harness import run_command

SCRIPT = """
import dataclasses, enum, sys
from safeproc.codec import decode, encode

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Request:
    size: int
    def doubled(self):
        return FACTOR * self.size

def scale(x):
    return FACTOR * x

def heavy():
    return len(LARGE)

def pack(obj):
    return [bytes(frame) for frame in encode(obj)]

FACTOR, LARGE = 2, bytes(1 << 20)
frames = pack([Request(3), Mode.FAST, scale, lambda x: x + FACTOR])
request, mode, function, anonymous = decode(frames)
assert (request, mode, function, anonymous(1)) == (Request(3), Mode.FAST, scale, 3)

# multiprocessing's spawn renames the script's module.
Request.__module__ = "__mp_main__"
assert decode(frames)[0] == Request(3)
Request.__module__ = "__main__"

# A name that has gone to another function must not stand for the old one.
old_scale = scale
def scale(x):
    return -x
assert decode(pack(old_scale))(4) == 8

# Code from another Python cannot be compared, so the name decides.
python, sys.implementation.cache_tag = sys.implementation.cache_tag, "cpython-39"
foreign = pack(scale)
sys.implementation.cache_tag = python
def scale(x):
    return 0
assert decode(foreign) is scale

# A large global does not travel with the function.
heavy_frames = pack(heavy)
assert len(heavy_frames[0]) < 1000 and decode(heavy_frames) is heavy
print(repr((frames, heavy_frames)))
"""

STRANGER = """
import pickle
from safeproc.codec import decode, encode

request, mode, function, anonymous = decode(frames)
assert (request.doubled(), mode.name, function(4), anonymous(1)) == (6, "FAST", 8, 3)
assert type(decode(frames)[0]) is type(request)
assert b"main_definition" in bytes(encode(request)[0])  # so it goes home as the original class
try:
    decode(heavy_frames)
except pickle.UnpicklingError as error:
    print(error)
"""


@pytest.mark.slow
def test_between_one_script_and_another():
    sent = run_command([sys.executable, "-c", SCRIPT]).stdout
    said = run_command([sys.executable, "-c", f"frames, heavy_frames = {sent}{STRANGER}"]).stdout
    assert "no __main__.heavy" in said and "define it in a module" in said
