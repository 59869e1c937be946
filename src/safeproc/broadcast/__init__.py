"""Object collectives over torch.distributed groups, through shared memory where ranks share a host.

They unpickle what the group's members send, as torch's do.
"""

from . import _call, _channel, _wait
from ._drop_ins import broadcast_object_list, broadcast_pyobj, recv_object_list, send_object_list
from ._into import broadcast_into
from ._objects import (
    all_gather_object,
    auto_transport,
    broadcast_object,
    gather_object,
    scatter_object,
)

__all__ = [
    "all_gather_object",
    "auto_transport",
    "broadcast_into",
    "broadcast_object",
    "broadcast_object_list",
    "broadcast_pyobj",
    "gather_object",
    "recv_object_list",
    "scatter_object",
    "send_object_list",
]

# For safeproc's other parts.
_seconds_of = _call.seconds_of
_channel_of = _channel.channel_of
_declare_world_of_one = _channel.declare_world_of_one
_Spinner = _wait.Spinner
