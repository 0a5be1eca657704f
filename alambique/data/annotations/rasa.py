"""Read the examples of Rasa's nlu.yml, with their intents and their entities."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.decoding import read_lines

MAX_CHARS = 64 << 20
# An entity is [words](type), [words](type:value), [words]{"entity": …} or [words][{"entity": …}, …].
ENTITY = re.compile(r"\[([^\[\]]+)\](?:\(([^:()]+)(?::[^()]*)?\)|(\{[^{}]*\})|(\[\s*\{[^\[\]]*\]))")


def rasa_records(file: DataFile) -> Iterator[tuple[int, Any]]:
    """Yield each example as a text with its intent and its entities' offsets. Synonyms and lookups are skipped."""
    if file.size > MAX_CHARS:
        raise row_error(file, "", "over 64 MiB, the limit for YAML. Split it.")
    try:
        # This loader makes only strings, so that the intent `no` stays a word.
        content = yaml.load("".join(read_lines(file)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise row_error(file, "", f"not valid YAML ({' '.join(str(error).split()):.160}). Fix it.") from error
    blocks = content.get("nlu") if isinstance(content, dict) else None
    if not isinstance(blocks, list):
        raise row_error(file, "", 'no list under "nlu". The only YAML that is read is Rasa\'s training data.')
    number = 0
    for block in (block for block in blocks if isinstance(block, dict) and "intent" in block):
        try:
            for example in _examples(block.get("examples", "")):
                number += 1
                yield -number, {"intent": block["intent"]} | _without_markup(example.strip())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"an example is not in Rasa's format ({error!s:.100}). Fix it."
            raise row_error(file, f"intent {block['intent']!s:.60}", problem) from error


def _examples(given: Any) -> list[str]:
    if isinstance(given, list):
        return [each["text"] if isinstance(each, dict) else each for each in given]
    lines = [line.strip() for line in given.splitlines() if line.strip() and not line.strip().startswith("#")]
    if stray := next((line for line in lines if not line.startswith("-")), None):
        raise ValueError(f"{stray!r:.40} does not start with a dash")
    return [line[1:] for line in lines]


def _without_markup(example: str) -> dict[str, Any]:
    text, position, entities = "", 0, []
    for found in ENTITY.finditer(example):
        text += example[position : found.start()]
        described = [{"entity": found[2]}] if found[2] else json.loads(found[4] or f"[{found[3]}]")
        for each in described:  # A role tells a city of departure from one of arrival, so it is part of the type.
            kind = ".".join(filter(None, (each["entity"], each.get("role"))))
            entities.append([len(text), len(text) + len(found[1]), kind])
        text, position = text + found[1], found.end()
    return {"text": text + example[position:], "entities": entities}
