"""Objects over the user's own ZMQ socket, sync or asyncio."""

from __future__ import annotations

from typing import Any

import zmq
import zmq.asyncio

from .codec import _borrowed_frames as borrowed_frames, _check_options as check_options, decode

__all__ = ["recv_object", "send_object"]


def send_object(socket: zmq.Socket[Any], obj: Any, *, allow_pickle: bool = False) -> Any:
    """Send `obj` as one multipart message. On an asyncio socket, await the result.

    Without pickle, dataclasses and msgspec Structs travel as their fields. `obj` may change as soon
    as this returns. If it cannot be encoded, nothing is sent.
    """
    frames = borrowed_frames(obj, allow_pickle, typed=True)
    # Copied now, since an asyncio socket may send later.
    return socket.send_multipart([zmq.Frame(frame, copy=True) for frame in frames], copy=False)


def recv_object(socket: zmq.Socket[Any], *, allow_pickle: bool = False, type: Any = None) -> Any:
    """Receive what `send_object` sent, as a `type` if given. On an asyncio socket, await it.

    A bad message is a ValueError, and the socket stays usable.
    """
    check_options(allow_pickle, type)
    if isinstance(socket, zmq.asyncio.Socket):
        return _recv_later(socket, allow_pickle, type)
    return decode(socket.recv_multipart(copy=False), allow_pickle=allow_pickle, type=type)


async def _recv_later(socket: zmq.asyncio.Socket, allow_pickle: bool, kind: Any) -> Any:
    """The receive starts in here, so a task that is cancelled before it runs takes no message."""
    return decode(await socket.recv_multipart(copy=False), allow_pickle=allow_pickle, type=kind)
