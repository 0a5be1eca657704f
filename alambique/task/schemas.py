"""Guess a JSON Schema from answers, and hold a value to a schema that was guessed or that the user declared."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from alambique.data.rows.labels import match_label
from alambique.task.fields import Path

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_ENUM = 200
ROWS_PER_ENUM_VALUE = 5
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")

Schema = dict[str, Any]
Key = TypeVar("Key")


def object_schema(properties: dict[str, Schema], required: Iterable[str] | None = None) -> Schema:
    """Return the schema of an object that has no other keys. By default it has all of these."""
    keys = list(properties if required is None else required)
    return {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}


def schema_of(values: Sequence[Any], copied: frozenset[Path], path: Path = ()) -> Schema:
    """Return a JSON schema that all `values` fit.

    It lists a field's values only if no new one is to be expected, and so never for one `copied` from the prompt.
    """
    options: list[Schema] = []
    if objects := [value for value in values if isinstance(value, dict)]:
        keys = key_order(objects)
        properties = {
            key: schema_of([each[key] for each in objects if key in each], copied, (*path, key)) for key in keys
        }
        options.append(object_schema(properties, [key for key in keys if all(key in each for each in objects)]))
    if lists := [value for value in values if isinstance(value, list)]:
        items = schema_of([item for each in lists for item in each], copied, (*path, "[]"))
        options.append({"type": "array", "items": items})
    types = dict.fromkeys(_TYPES[type(value)] for value in values if not isinstance(value, dict | list))
    strings = Counter(value for value in values if isinstance(value, str))
    for name in types:
        if name == "string" and path not in copied and _is_closed(strings):
            options.append({"type": name, "enum": sorted(strings)})
        elif name != "integer" or "number" not in types:
            options.append({"type": name})
    if options in ([], [{"type": "null"}]):  # The rows do not show what else may stand here.
        return {}
    return options[0] if len(options) == 1 else {"anyOf": options}


def _is_closed(strings: Counter[str]) -> bool:
    return 2 <= len(strings) <= MAX_ENUM and min(strings.values()) >= ROWS_PER_ENUM_VALUE and strings.total() >= 50


def key_order(objects: Iterable[Iterable[Key]]) -> list[Key]:
    """Return all keys in an order that suits each object, since a student writes them in one order."""
    keys: list[Key] = []
    for order in sorted(dict.fromkeys(map(tuple, objects)), key=len, reverse=True):
        for place, key in enumerate(order):
            if key not in keys:
                keys.insert(keys.index(order[place - 1]) + 1 if place else 0, key)
    return keys


def as_hint(schema: Schema) -> Schema:
    """Return a guessed schema without what only reflects the few examples: required keys, and closed lists."""
    hint = _with_inner(schema, as_hint)
    return {
        "examples" if key == "enum" else key: value
        for key, value in hint.items()
        if key not in ("required", "additionalProperties")
    }


def with_every_key(schema: Schema) -> Schema:
    """Return a schema in which each optional key is required and may be null.

    llama.cpp and Ollama write required keys first, so a model that would start with an optional one leaves it out.
    """
    full = _with_inner(schema, with_every_key)
    if "properties" not in full:
        return full
    required = full.get("required", ())
    properties = {
        key: inner if key in required else {"anyOf": [inner, {"type": "null"}]}
        for key, inner in full["properties"].items()
    }
    return full | {"properties": properties, "required": list(dict.fromkeys([*properties, *required]))}


def _with_inner(schema: Schema, change: Any) -> Schema:
    def changed(inner: Any) -> Any:
        return (
            list(map(changed, inner))
            if isinstance(inner, list)
            else change(inner)
            if isinstance(inner, dict)
            else inner
        )

    named = {key: {n: changed(inner) for n, inner in schema[key].items()} for key in _NAMED_SCHEMAS if key in schema}
    return schema | named | {key: changed(schema[key]) for key in ("items", "anyOf", "oneOf") if key in schema}


def resembles(value: Any, guessed: Schema, is_root: bool = True) -> bool:
    """Say whether a value is of the kind that the examples show.

    A new key, a missing one, a null or another type of scalar may well be right, since the examples are only a sample.
    """
    if "anyOf" in guessed:
        return any(resembles(value, option, is_root) for option in guessed["anyOf"])
    kind = guessed.get("type")
    if kind == "object" and isinstance(value, dict):
        known = value.keys() & guessed["properties"].keys()
        is_foreign = is_root and guessed["required"] and value and not known  # Such as {"error": "..."}.
        return not is_foreign and all(resembles(value[key], guessed["properties"][key], False) for key in known)
    if kind == "array" and isinstance(value, list):
        return all(resembles(item, guessed["items"], False) for item in value)
    return kind is None or value is None or not (is_root or kind == "object" or isinstance(value, dict))


def conforms(value: Any, declared: Schema) -> bool:
    """Say whether a value is valid, once the nulls that `with_every_key` asked for are removed from it in place."""
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    validator = validator_for(declared, Draft202012Validator)(declared, registry=Registry())  # It fetches no $ref.
    for *path, key in {(*e.absolute_path,) for e in _with_causes(validator.iter_errors(value)) if e.instance is None}:
        holder = value
        for step in path:
            holder = holder[step]
        if isinstance(holder, dict):
            del holder[key]
    return bool(validator.is_valid(value))


def _with_causes(errors: Iterable["ValidationError"]) -> Iterator["ValidationError"]:
    for error in errors:
        yield error
        yield from _with_causes(error.context)


def in_one_spelling(value: Any, schema: Any) -> Any:
    """Return a copy with its keys in the schema's order, others after them, and listed strings as they are listed."""
    if not isinstance(schema, dict):
        return value
    kind = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else "string"
    alike = [each for each in schema.get("anyOf", ()) if isinstance(each, dict) and each.get("type") == kind]
    schema = alike[0] if len(alike) == 1 else schema
    if isinstance(value, dict):
        known = schema.get("properties", {})
        return {key: in_one_spelling(value[key], known.get(key)) for key in (*known, *value) if key in value}
    if isinstance(value, list):
        return [in_one_spelling(item, schema.get("items")) for item in value]
    listed = [each for each in schema.get("enum", ()) if isinstance(each, str)]
    return match_label(value, listed) or value if listed and isinstance(value, str) else value
