"""Objects over the user's own ZMQ socket, sync or asyncio."""

from __future__ import annotations

from typing import Any

import zmq
import zmq.asyncio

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
    if isinstance(socket, zmq.asyncio.Socket):
        return _recv_later(socket, allow_pickle)
    return codec.decode(socket.recv_multipart(copy=False), allow_pickle=allow_pickle)


async def _recv_later(socket: zmq.asyncio.Socket, allow_pickle: bool) -> Any:
    """The receive starts in here, so a task that is cancelled before it runs takes no message."""
    return codec.decode(await socket.recv_multipart(copy=False), allow_pickle=allow_pickle)
