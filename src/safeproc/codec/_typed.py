"""Dataclasses and msgspec Structs without pickle: they travel as their fields, with no class name.

Only the receiver names a type, so a message cannot choose the code that builds it.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import msgspec


def is_record(node: object) -> bool:
    return isinstance(node, msgspec.Struct) or dataclasses.is_dataclass(type(node))


def fields_of(record: Any) -> dict[str, Any] | list[Any]:
    """One level of a record, in the shape that `msgspec.convert` reads.

    `msgspec.to_builtins` would go deeper, and lose the types of what the fields hold.
    """
    if not isinstance(record, msgspec.Struct):
        pairs = ((field.name, getattr(record, field.name)) for field in dataclasses.fields(record))
        return {name: value for name, value in pairs if value is not msgspec.UNSET}
    config, names = record.__struct_config__, record.__struct_encode_fields__
    defaults = record.__struct_defaults__ if config.omit_defaults else ()
    default_of = dict(zip(names[::-1], defaults[::-1], strict=False))
    fields: dict[str, Any] = {} if config.tag_field is None else {config.tag_field: config.tag}
    fields.update(zip(names, msgspec.structs.astuple(record), strict=True))
    for name in reversed(names):
        if fields[name] is msgspec.UNSET or fields[name] is default_of.get(name, msgspec.UNSET):
            del fields[name]
        elif config.array_like:  # only the end of an array can be left out
            break
    return list(fields.values()) if config.array_like else fields


def simplified(node: Any) -> Any:
    """What stands for a record, an enum or a named tuple. Anything else is returned as it is."""
    if is_record(node):
        return fields_of(node)
    if isinstance(node, enum.Enum):
        return node.value
    return tuple(node) if isinstance(node, tuple) and hasattr(node, "_fields") else node


def check_keys(keys: Any) -> None:
    if any(map(is_record, keys)):
        raise TypeError("a record as a key, or in a set, needs allow_pickle=True")


def check_type(kind: Any) -> None:
    """Raise before a message is taken, if no message could be converted to `kind`."""
    if isinstance(kind, str) or is_record(kind):
        raise TypeError(f"type must be a class or an annotation, not {kind!r}")
    msgspec.msgpack.Decoder(kind)


def convert(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except Exception as error:  # msgspec takes a tensor for a mapping, and a type may check itself
        name = kind.__name__ if isinstance(kind, type) else kind
        raise ValueError(f"the message is no {name}: {error!s:.300}") from None
