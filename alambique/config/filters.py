"""A source's `where`: one comparison on one column, such as `edu_score >= 3` or `lang == "pt"`."""

import math
import operator
import re
from dataclasses import dataclass

COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}


@dataclass(frozen=True)
class Filter:
    column: str
    sign: str
    value: float | str

    def keeps(self, cell: object) -> bool:
        """An empty cell never passes. Raises ValueError when a number is expected and the cell holds none."""
        if cell is None or cell == "":
            return False
        compare = COMPARISONS[self.sign]
        if isinstance(self.value, str):
            return compare(str(cell).lower() if isinstance(cell, bool) else str(cell).strip(), self.value)
        return compare(float(str(cell).replace(",", ".")), self.value)


def parse_filter(text: str) -> Filter:
    found = re.fullmatch(r"""([^<>=!]+)(>=|<=|==|!=|>|<) *("[^"]*"|'[^']*'|[\w.+-]+)""", text.strip())
    if not found:
        raise ValueError(f'expected one comparison, such as edu_score >= 3 or lang == "pt", not {text!r}')
    column, sign, value = found.groups()
    try:
        if math.isfinite(number := float(value)):
            return Filter(column.strip(), sign, number)
    except ValueError:
        pass
    return Filter(column.strip(), sign, value.strip("\"'"))
