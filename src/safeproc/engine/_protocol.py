"""What an owner and its ranks say to each other."""

from __future__ import annotations

import msgspec

from ..shm import Segment

# What a command asks of a rank.
BUILD = 0  # make the engine
CALL = 1  # run a method
RUN = 2  # run one of safeproc's own functions
OPEN = 3  # begin a stream, which may produce `count` items
CREDIT = 4  # the stream may now have produced `count` items in all
CANCEL = 5  # nobody waits for this call any more
PAUSE = 6  # run no step with the other ranks, since one of them has a call of its own
RESUME = 7
CLOSE = 8

# A rank ends its part of each call with exactly one of these replies.
VALUE = 0
FAILURE = 1
SECONDARY = 2  # a failure that is often only the effect of another rank's
DROPPED = 3  # the call was cancelled, or has failed on another rank
# These may come before it.
ITEM = 4
TAKEN = 5  # the arguments have been read, so their memory is free
DEFERRED = 6  # the rank goes on to its next command, and answers this one later
CLEANING = 7  # all calls are done, and the engine's own clean-up begins
# This belongs to no call. Its id is the number of steps that the rank has run.
STEPS = 8

INLINE_LIMIT = 32 << 10  # a larger body travels beside its message
ALL_RANKS = -1

# One frame, several small ones, or their place in shared memory. An int stands for itself, since
# a step may send hundreds of token ids.
Body = bytes | list[bytearray] | Segment | int


class Command(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    id: int
    action: int
    shared: bool  # all ranks get it
    body: Body = b""
    method: str = ""
    reply: int = ALL_RANKS  # the rank whose values travel
    count: int = 0
    report_taken: bool = False  # the owner needs the arguments' room before the call's end
    attached: list[int] | None = None  # the sizes of frames that follow, in place of `body`


class Reply(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    id: int
    status: int
    body: Body = b""  # a value, an item, or a failure's exception
    text: str = ""  # a failure's summary and traceback
    attached: list[int] | None = None
