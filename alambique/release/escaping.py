"""Keep what came from a user as text on the Hub's page."""

import json
import re


def text(value: object) -> str:
    """One line that Markdown and HTML both show as it is written."""
    line = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//))", r"\\\1", line)


def literal(value: str) -> str:
    """A Python string that cannot end its code fence."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060")
