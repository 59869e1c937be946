"""Objects over the user's own ZMQ socket, sync or asyncio."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable
from typing import Any

import zmq

from . import codec

__all__ = ["recv_object", "send_object"]


def send_object(socket: zmq.Socket[Any], obj: Any, *, allow_pickle: bool = False) -> Any:
    """Send `obj` as one multipart message. On an asyncio socket, await the result.

    `obj` may change as soon as this returns. If it cannot be encoded, nothing is sent.
    """
    # Copied now, since an asyncio socket may send later.
    frames = [zmq.Frame(frame, copy=True) for frame in codec.encode(obj, allow_pickle=allow_pickle)]
    return socket.send_multipart(frames, copy=False)


def recv_object(socket: zmq.Socket[Any], *, allow_pickle: bool = False) -> Any:
    """Receive what `send_object` sent. On an asyncio socket, await the result.

    A bad message is a ValueError, and the socket stays usable.
    """

    async def decoded(message: Awaitable[Any]) -> Any:
        return codec.decode(await message, allow_pickle=allow_pickle)

    frames: Any = socket.recv_multipart(copy=False)
    if inspect.isawaitable(frames):
        return decoded(frames)
    return codec.decode(frames, allow_pickle=allow_pickle)
