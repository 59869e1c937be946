"""Objects over the user's own sockets, sync and asyncio."""

import asyncio
import contextlib
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zmq
import zmq.asyncio
from codec.kinds import Box, all_bytes, assert_same

from safeproc.zmq import recv_object, send_object

from harness import run_command


@pytest.fixture(params=["inproc", "ipc"])
def address(request):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        yield f"{request.param}://{folder}/socket"


@contextlib.contextmanager
def pair(address, kind=zmq.Context):
    with kind() as context, context.socket(zmq.PAIR) as one, context.socket(zmq.PAIR) as other:
        one.linger = other.linger = 0
        one.rcvtimeo = other.rcvtimeo = 60_000
        one.bind(address)
        other.connect(address)
        yield one, other


def message():
    large = torch.arange(100_000)
    return {"fp8": all_bytes(torch.float8_e5m2), "large": large, "none": large[:0], "a": np.ones(3)}


def test_the_result_is_exact_and_the_source_may_change_at_once(address):
    with pair(address) as (one, other):
        send_object(one, sent := message())
        sent["large"].zero_()
        result = recv_object(other)
    assert_same(result, message())
    result["large"] += 1
    result["a"] += 1
    assert not sent["large"].any()


def test_both_sides_must_allow_a_pickle_and_a_bad_message_spoils_nothing(address):
    with pair(address) as (one, other):
        with pytest.raises(TypeError, match="allow_pickle=True"):
            send_object(one, [torch.ones(2), range(1)])
        one.send_multipart([b"not ours", b"at all"])
        for _ in range(2):
            send_object(one, Box(message()), allow_pickle=True)
        with pytest.raises(ValueError, match="not made by"):
            recv_object(other)
        with pytest.raises(ValueError, match="hold a pickle"):
            recv_object(other)
        assert_same(recv_object(other, allow_pickle=True), Box(message()))


def test_the_sockets_own_timeout_holds(address):
    with pair(address) as (one, _), pytest.raises(zmq.Again):
        one.rcvtimeo = 1
        recv_object(one)


def test_asyncio(address):
    async def main():
        with pair(address, zmq.asyncio.Context) as (one, other):
            receiving = asyncio.create_task(recv_object(other))
            sending = send_object(one, sent := message())
            sent["large"].zero_()
            await sending
            assert_same(await receiving, message())

            await send_object(other, Box(1), allow_pickle=True)
            with pytest.raises(ValueError, match="hold a pickle"):
                await recv_object(one)

    asyncio.run(main())


@pytest.mark.parametrize("started", [False, True])
def test_a_cancelled_receive_takes_no_message(address, started):
    async def main():
        with pair(address, zmq.asyncio.Context) as (one, other):
            task = asyncio.create_task(recv_object(other))
            if started:
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            await send_object(one, "first")
            await send_object(one, "second")
            return await recv_object(other)

    assert asyncio.run(main()) == "first"


@pytest.mark.slow
def test_the_example():
    out = run_command([sys.executable, Path(__file__).parents[1] / "examples/zmq_worker.py"]).stdout
    samples = re.findall(r"worker \d sampled (\[.*\])", out)
    assert len(samples) == len(set(samples)) == out.count("refused a pickle: the frames hold") == 2


def test_a_typed_message_and_a_wrong_argument_that_loses_none(address):
    with pair(address) as (one, other):
        for _ in range(2):
            send_object(one, [Box(message())])
        for wrong in ({"type": "Box"}, {"type": Box(1)}, {"allow_pickle": "False"}):
            with pytest.raises(TypeError):
                recv_object(other, **wrong)
        with pytest.raises(TypeError, match="allow_pickle"):
            send_object(one, range(1), allow_pickle="False")
        assert_same(recv_object(other, type=list[Box]), [Box(message())])
        with pytest.raises(ValueError, match="the message is no Box"):
            recv_object(other, type=Box)


def test_a_typed_message_on_an_asyncio_socket(address):
    async def main():
        with pair(address, zmq.asyncio.Context) as (one, other):
            await send_object(one, Box(message()))
            return await recv_object(other, type=Box)

    assert_same(asyncio.run(main()), Box(message()))
