"""Read what the user declares of a task: --labels, --schema, --tools and --system-file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from alambique.data.files.data_file import DataFile, is_unicode, row_error
from alambique.data.files.decoding import read_lines
from alambique.data.files.finding import find_files
from alambique.data.files.header import Header
from alambique.data.rows.cells import written
from alambique.data.rows.columns import CLASS, LABEL
from alambique.data.rows.readers import read_rows
from alambique.errors import InputError
from alambique.task.fields import MAX_DEPTH, parse_structure
from alambique.task.schemas import Schema, conforms
from alambique.task.spec import Tool, function_of

MAX_BYTES = 4 << 20
MAX_DECLARED_LABELS = 10_000
TABLES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
NAMES = (*LABEL, *CLASS, "labels", "rotulos", "name", "nome")
DESCRIPTIONS = ("description", "descricao", "definition", "definicao", "meaning")


def read_shape(labels: Any, schema: Any, tools: Any) -> tuple[dict[str, str] | None, Schema | None, list[Tool] | None]:
    """Return what --labels, --schema and --tools hold. At most one may be given."""
    flags = {"--labels": labels, "--schema": schema, "--tools": tools}
    if len(given := [flag for flag, value in flags.items() if value is not None]) > 1:
        raise InputError(f"{given[0]} and {given[1]} each give the answer's shape. Leave one out.")
    return (
        None if labels is None else read_labels(labels),
        None if schema is None else read_schema(schema),
        None if tools is None else read_tools(tools),
    )


def read_text(place: str | os.PathLike[str], flag: str) -> str:
    return "".join(read_lines(_file(place, flag))).strip()


def _file(place: str | os.PathLike[str], flag: str) -> DataFile:
    path = Path(place).expanduser()
    if not os.path.isfile(path):
        raise InputError(f"{flag} {os.fspath(place):.200}: no such file.")
    if not 0 < path.stat().st_size <= MAX_BYTES:
        raise InputError(f"{flag} {path} is {'over 4 MiB, the limit' if path.stat().st_size else 'empty'}.")
    return DataFile(path, path.name)


def _json(given: Any, flag: str) -> Any:
    """Return the object or list in a file, or a copy of one that was given from Python."""
    is_file = isinstance(given, str | os.PathLike)
    try:
        text = read_text(given, flag) if is_file else json.dumps(given)
        json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{flag}{f' {given}' if is_file else ''} is not valid JSON ({error}). Fix it.") from error
    if (value := parse_structure(text)) is None:
        raise InputError(f"{flag} takes a JSON object or list, at most {MAX_DEPTH} levels deep.")
    return value


def read_labels(given: Any) -> dict[str, str]:
    """Return each label's description, or "". `given` is A,B,C, a file, a list, or a mapping to descriptions."""
    pairs = [(written(name, "--labels").strip(), written(text, "--labels").strip()) for name, text in _pairs(given)]
    pairs = [(name, text) for name, text in pairs if name]
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise InputError(f"--labels has {repeated[0]!r:.60} twice. Remove one.")
    if not 2 <= len(pairs) <= MAX_DECLARED_LABELS:
        raise InputError(
            f"--labels takes from 2 to {MAX_DECLARED_LABELS:,} labels, and found {len(pairs):,}. "
            "Write them as A,B,C, or give a file with one on each line."
        )
    return dict(pairs)


def _pairs(given: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        is_wrapped = len(given) == 1 and isinstance(inner := next(iter(given.values())), list | dict)
        return _pairs(inner) if is_wrapped else given.items()
    if not isinstance(given, str | os.PathLike):
        return [_described(each, "--labels") for each in given]
    spec = os.fspath(given)
    if not is_unicode(spec):
        raise InputError("--labels is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    if "," in spec and not os.path.isfile(os.path.expanduser(spec)):
        return [(name, "") for name in spec.split(",")]
    file = _file(spec, "--labels")
    if file.kind == "json":
        return _pairs(_json(spec, "--labels"))
    return _table(spec) if file.path.suffix.lower() in TABLES else _lines(read_text(spec, "--labels"))


def _described(row: Any, place: str) -> tuple[Any, Any]:
    if not isinstance(row, Mapping):
        return row, ""
    header = Header(row)
    if not (names := header.every(NAMES)):
        raise InputError(f'{place}: no column of labels. Name the columns "label" and, if there is one, "description".')
    return row[names[0]], next((row[name] for name in header.every(DESCRIPTIONS)), "")


def _table(spec: str) -> Iterator[tuple[Any, Any]]:
    for file in find_files(spec):
        for place, row in read_rows(file, lambda names: bool(Header(names).every(NAMES))):
            if isinstance(row, list):
                raise row_error(file, place, 'expected an object such as {"label": "…"}, found a list.')
            yield _described(row, str(file))


def _lines(text: str) -> list[tuple[str, str]]:
    """Return the labels of lines such as `refund: wants money back`. A name that holds a colon is kept whole."""
    lines = [re.sub(r"^[-*•]\s+", "", line.strip()) for line in text.splitlines() if line.strip()]
    if len(lines) == 1:
        return [(name, "") for name in lines[0].split(",")]
    pairs = [(name, "".join(rest)) for name, *rest in (re.split(r":\s|\t| [-–—] ", line, maxsplit=1) for line in lines)]
    are_groups = len({name for name, _ in pairs}) < len(set(lines))  # As in "Billing: refund" and "Billing: invoice".
    return [(line, "") for line in lines] if are_groups else pairs


def read_schema(given: Any) -> Schema:
    """Return the JSON Schema in a file, a mapping or a Pydantic model. It may be wrapped as a `response_format`."""
    schema = _json(given.model_json_schema() if hasattr(given, "model_json_schema") else given, "--schema")
    for wrapper in ("response_format", "json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    shaping = {"properties", "enum", "anyOf", "oneOf", "allOf", "$ref"}
    if not (isinstance(schema, dict) and (schema.get("type") in ("object", "array") or shaping & schema.keys())):
        raise InputError('--schema takes the JSON Schema of an object or a list, such as {"type": "object", …}.')
    return _checked(schema, "--schema")


def read_tools(given: Any) -> list[Tool]:
    """Return the tools in a file or a list, each as OpenAI's API takes it."""
    listed = _json(given, "--tools")
    listed = listed.get("tools", [listed]) if isinstance(listed, dict) else listed
    functions = [function_of(each) if isinstance(each, dict) else {} for each in listed or [None]]
    tools: dict[str, Tool] = {}
    for number, function in enumerate(functions, 1):
        if not isinstance(name := function.get("name"), str) or name in tools:
            raise InputError(f'--tools: tool {number} needs a "name" of its own, as in OpenAI\'s list of tools.')
        own = {key: value for key, value in function.items() if key not in ("type", "input_schema")}
        if parameters := function.get("parameters") or function.get("input_schema"):  # The second is Anthropic's.
            own["parameters"] = _checked(parameters, f"--tools: the parameters of {name!r:.60}")
        tools[name] = {"type": "function", "function": own}
    return list(tools.values())


def _checked(schema: Any, place: str) -> Schema:
    from jsonschema import SchemaError
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        if not isinstance(schema, dict):
            raise SchemaError("it is not an object")
        validator_for(schema, Draft202012Validator).check_schema(schema)
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in re.findall(r'"\$ref": ("[^"]*")', json.dumps(schema)):
            resolver.lookup(json.loads(reference))
        conforms({}, schema)
    except SchemaError as error:
        raise InputError(f"{place}: not a valid JSON Schema ({error.message:.200}). Fix it.") from error
    except (Unresolvable, RecursionError) as error:
        raise InputError(f"{place}: a $ref leads nowhere, or to another file. Put its target in $defs.") from error
    return schema
