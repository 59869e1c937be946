"""Object collectives over torch.distributed groups, through shared memory where ranks share a host.

They unpickle what the group's members send, as torch's do.
"""

from . import _channel, _groups, _rendezvous, _wait
from ._drop_ins import broadcast_object_list, broadcast_pyobj, recv_object_list, send_object_list
from ._objects import (
    all_gather_object,
    auto_transport,
    broadcast_object,
    gather_object,
    scatter_object,
)
from ._weights import Shard, Update, broadcast_into, receive_weights, send_weights

__all__ = [
    "Shard",
    "Update",
    "all_gather_object",
    "auto_transport",
    "broadcast_into",
    "broadcast_object",
    "broadcast_object_list",
    "broadcast_pyobj",
    "gather_object",
    "receive_weights",
    "recv_object_list",
    "scatter_object",
    "send_object_list",
    "send_weights",
]

# For safeproc's other parts.
_seconds_of = _wait.seconds_of
_channel_of = _channel.channel_of
_declare_world_of_one = _channel.declare_world_of_one
_join = _rendezvous.join
_new_listener, _open_store = _groups.new_listener, _groups.open_store
_exchange_places, _new_group = _groups.exchange_places, _groups.new_group
_device_backend, _device_identity = _groups.device_backend, _groups.device_identity
_gather_in_store = _groups.gather_in_store
_gloo_at = _groups.gloo_at
_Spinner = _wait.Spinner
