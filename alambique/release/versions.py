"""Semantic versions, as semver.org 2.0.0 defines and orders them."""

import re

from alambique.errors import InputError

_NUMBER = r"(?:0|[1-9][0-9]*)"
_LABEL = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
SEMANTIC = re.compile(
    rf"v?({_NUMBER}\.{_NUMBER}\.{_NUMBER})(?:-({_LABEL}(?:\.{_LABEL})*))?(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)


def check_version(version: str, lowest: str | None = None) -> str:
    """The version without a leading v, if it is semantic and not below `lowest`."""
    rank = precedence(version)
    if lowest is not None and rank < precedence(lowest):
        raise InputError(f"version {version} is below the recipe's lowest version. Use {lowest} or later.")
    return version.removeprefix("v")


def precedence(version: str) -> tuple[list[int], bool, list[tuple[bool, int, str]]]:
    """A sort key: a pre-release comes before its release, and its numbers before its words."""
    if not (match := SEMANTIC.fullmatch(version)):
        raise InputError(f"{version!r} is not a semantic version. Write MAJOR.MINOR.PATCH, as in 0.1.0 or 1.0.0-rc.1.")
    labels = match[2].split(".") if match[2] else []
    ranks = [(False, int(label), "") if label.isdigit() else (True, 0, label) for label in labels]
    return [int(number) for number in match[1].split(".")], not labels, ranks
