import contextlib
import os
import random

from hypothesis import given, strategies as st

from safeproc.engine._connection import Attachment, Reader, Writer, to_buffers
from safeproc.engine._protocol import Reply

SIZES = st.sampled_from([0, 1, 63, 4096, 65_536, 200_000])


@given(st.lists(SIZES | st.lists(SIZES, min_size=1, max_size=4), max_size=12), st.booleans())
def test_messages_of_any_size_arrive_whole_and_in_order(sizes, eager):
    chance = random.Random(0)
    bodies = [
        Attachment(map(chance.randbytes, size)) if type(size) is list else chance.randbytes(size)
        for size in sizes
    ]
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK)
    reader, writer, arrived = Reader(read_fd, Reply), Writer(write_fd), []
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, read_fd)
        for id, body in enumerate(bodies):
            writer.write(to_buffers([Reply(id, 0, body), Reply(-1, 0, id)]))
            arrived += reader.read() if eager else ()
        while not writer.flush():
            arrived += reader.read()
        assert not reader.ended
        os.close(write_fd)
        while not reader.ended:
            arrived += reader.read()
    assert [(reply.id, reply.body) for reply in arrived[::2]] == list(enumerate(bodies))
    assert [reply.body for reply in arrived[1::2]] == list(range(len(bodies)))
