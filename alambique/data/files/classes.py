"""Give a ClassLabel's numbers the names that a Parquet file's metadata or a Hub card declares for them."""

import json
from collections.abc import Mapping
from typing import Any

Classes = tuple[tuple[str, tuple[str, ...]], ...]  # It pairs a column with the names of its classes.

NESTING = ("feature", "dtype", "sequence", "list", "large_list", "class_label")


def _names(feature: Any) -> tuple[str, ...]:
    """Return the class names of a feature, or of a list of such features."""
    feature = feature[0] if isinstance(feature, list) and len(feature) == 1 else feature
    if not isinstance(feature, dict):
        return ()
    if isinstance(names := feature.get("names"), dict):  # A card numbers them.
        names = [names.get(str(number), names.get(number)) for number in range(len(names))]
    if isinstance(names, list):
        return tuple(map(str, names))
    return next(filter(None, (_names(feature.get(key)) for key in NESTING)), ())


def declared_classes(features: Any) -> Classes:
    """Return the classes of `features`, which are an object in Parquet and a list on a card."""
    if isinstance(features, list):
        features = {each.get("name"): each for each in features if isinstance(each, dict)}
    named = ((str(column), _names(each)) for column, each in features.items()) if isinstance(features, dict) else ()
    return tuple((column, names) for column, names in named if names)


def parquet_classes(metadata: Mapping[bytes, bytes] | None) -> Classes:
    try:
        return declared_classes(json.loads((metadata or {})[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return ()


def with_class_names(row: Any, classes: Classes) -> Any:
    """Return a row with names for its classes' numbers. `datasets` gives an unlabelled row -1, which becomes None."""

    def named(cell: Any, names: tuple[str, ...]) -> Any:
        if isinstance(cell, list):
            return [named(each, names) for each in cell]
        is_number = type(cell) is int or (isinstance(cell, str) and cell not in names and cell.lstrip("-").isdecimal())
        if not is_number or int(cell) >= len(names):
            return cell
        return names[int(cell)] if int(cell) >= 0 else None

    # Beside a list of options, a number is the place of the right one.
    if not (classes and isinstance(row, dict)) or row.keys() & {"options", "choices", "endings"}:
        return row
    return row | {column: named(row[column], names) for column, names in classes if column in row}
