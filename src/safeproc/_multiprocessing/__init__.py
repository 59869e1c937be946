"""Internal: `get_context`, and what a child can be given only as it starts.

Importing this loads no torch.
"""

from ._context import get_context
from ._inheritance import Inheritance, inherit, is_in_shared_memory

__all__ = ["Inheritance", "get_context", "inherit", "is_in_shared_memory"]
