"""Hold one copy of the tools that a log repeats in every row. Parsed, a list of 60 tools takes 200 kB."""

from collections import deque
from typing import Any

HOLDERS = ("request", "body", "proxy_server_request", "model_parameters", "input")
REMEMBERED = 32


class SharedTools(list[Any]):
    """A list of tools that many rows hold. It hashes by identity, so that what is made from it can be cached."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


_recent: deque[SharedTools] = deque(maxlen=REMEMBERED)


def share_tools(row: Any) -> Any:
    """Return the row, after replacing its list of tools with an equal one that an earlier row had."""
    if isinstance(row, dict):
        if isinstance(tools := row.get("tools"), list) and tools and all(isinstance(tool, dict) for tool in tools):
            if (known := next((each for each in tuple(_recent) if each == tools), None)) is None:
                _recent.appendleft(known := SharedTools(tools))
            row["tools"] = known
        for key in HOLDERS:
            if key in row:
                share_tools(row[key])
    return row
