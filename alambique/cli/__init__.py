"""The command line: parse, call one function, print."""

__all__: list[str] = []
