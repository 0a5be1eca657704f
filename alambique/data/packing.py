"""Fill rows with several short examples each, so that a step of `batch` rows is about `batch` · `context` tokens."""

from bisect import bisect_left, insort
from collections.abc import Sequence


def pack(lengths: Sequence[int], context: int) -> list[list[int]]:
    """The indexes of the examples in each row: longest first, each into the fullest row that still has room."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # sorted, each size once
    waiting: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room, row = context, list[int]()
            rows.append(row)
        else:
            room = rooms[place]
            row = waiting[room].pop()
            if not waiting[room]:
                del waiting[room], rooms[place]
        row.append(index)
        room -= lengths[index]
        if room not in waiting:
            insort(rooms, room)
        waiting.setdefault(room, []).append(row)
    return rows
