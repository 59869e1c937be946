"""Objects to frames and back. The bytes of tensors and arrays travel in frames of their own."""

from ._format import decode, encode

__all__ = ["decode", "encode"]
