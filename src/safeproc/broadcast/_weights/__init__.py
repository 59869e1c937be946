"""Weight updates. The ranks describe their tensors, compare them, plan, and then move bytes."""

from ._calls import Update, broadcast_into, receive_weights, send_weights
from ._shard import Shard

__all__ = ["Shard", "Update", "broadcast_into", "receive_weights", "send_weights"]
