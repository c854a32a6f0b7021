"""Decodes a batch's payload, as batch.proto lays it out, to NumPy arrays and plain values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from shardfeed.v1.batch_pb2 import Node, Span


def decode(payload: bytearray, layout_offset: int) -> Any:
    """The arrays are views of `payload`. For bfloat16 and float8, import ml_dtypes first."""
    return _value(Node.FromString(bytes(payload[layout_offset:])), memoryview(payload))


def _value(node: Node, payload: memoryview) -> Any:
    def values(nodes: Iterable[Node]) -> list[Any]:
        return [_value(item, payload) for item in nodes]

    def span(where: Span) -> memoryview:
        return payload[where.offset : where.offset + where.size]

    match kind := node.WhichOneof("kind"):
        case "tensor":
            tensor = node.tensor
            return np.frombuffer(span(tensor.data), tensor.dtype).reshape(tuple(tensor.shape))
        case "list":
            return values(node.list.items)
        case "tuple":
            return tuple(values(node.tuple.items))
        case "named_tuple":
            return dict(zip(node.named_tuple.fields, values(node.named_tuple.items), strict=True))
        case "mapping":
            return dict(zip(values(node.mapping.keys), values(node.mapping.values), strict=True))
        case "null":
            return None
        case "boolean" | "integer" | "real" | "text":
            return getattr(node, kind)
        case "big_integer":
            return int(node.big_integer)
        case "surrogate_text":
            return node.surrogate_text.decode(errors="surrogatepass")
        case "blob":
            return bytes(span(node.blob))
        case _:
            raise ValueError("the batch holds a kind of value that these stubs do not know")
