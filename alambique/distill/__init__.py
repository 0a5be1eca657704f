"""The `distill` command: from rows to a scored release."""
