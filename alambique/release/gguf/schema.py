"""Restate a JSON schema so that llama.cpp's grammar lets a model write its keys in the order that it learned.

That grammar puts every `required` key before the optional ones, so a model that writes an optional key earlier is
forced off its answer. It keeps the order among optional keys, and overlooks `allOf` beside `properties`.
"""

from itertools import takewhile
from typing import Any

_ONE, _LISTED, _NAMED = ("items", "additionalProperties"), ("anyOf", "oneOf", "prefixItems"), ("$defs", "definitions")


def in_written_order(schema: Any) -> Any:
    """Return a schema that accepts the same values, with each key after an optional one required by `allOf`."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for key, inner in schema.items():
        if key in _ONE:
            schema[key] = in_written_order(inner)
        elif key in _LISTED:
            schema[key] = list(map(in_written_order, inner))
        elif key in (*_NAMED, "properties"):
            schema[key] = {name: in_written_order(each) for name, each in inner.items()}
    required = schema.get("required", [])
    first = list(takewhile(required.__contains__, schema.get("properties", required)))
    if later := [key for key in required if key not in first]:
        schema |= {"required": first, "allOf": [*schema.get("allOf", []), {"required": later}]}
    return schema
