"""Reads the texts of dates inside an export, as `input/dates.py` has them read for training.

An export can call no library, and a .keras file has no op for strings. So this is arithmetic on the
codes of the characters. `ops` is NumPy or `keras.ops`.
"""

import math
from typing import Any

from trainer.input import dates
from trainer.input.dates import flags

WIDTH = 64  # The characters that are looked at.
_LONGEST_SHIFT = 3
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def of_codes(ops: Any, codes: Any, day_first: bool) -> Any:
    """The features of dates that start with the year, name their month, or are in this order."""

    def within(values: Any, first: str, last: str) -> Any:
        return flags(ops, ops.logical_and(values >= ord(first), values <= ord(last)))

    def at(values: Any, offset: int) -> Any:
        """For each place, what stands so many places after it."""
        return ops.pad(values, [(0, 0), (_LONGEST_SHIFT,) * 2])[
            :, _LONGEST_SHIFT + offset : offset - _LONGEST_SHIFT or None
        ]

    digits, lower = within(codes, "0", "9"), codes + 32 * within(codes, "A", "Z")
    letters = within(lower, "a", "z")
    begun = ops.cumsum(digits * (1 - at(digits, -1)), 1)  # How many numbers, up to each place.

    def number(field: int) -> Any:
        own = flags(ops, ops.equal(begun, field)) * digits
        places = ops.sum(own, 1, keepdims=True) - ops.cumsum(own, 1)
        return ops.round(ops.sum(own * (codes - 48) * ops.exp(places * math.log(10)), 1))

    # The first three characters of each word, as one number.
    words = (lower * 128**2 + at(lower, 1) * 128 + at(lower, 2)) * letters * (1 - at(letters, -1))

    def starts(word: str) -> Any:
        return flags(ops, ops.equal(words, sum(ord(c) * 128**n for n, c in enumerate(word[::-1]))))

    # The month is named before the year, and after a weekday that may look like one, as Mardi does.
    months = sum(starts(name) * n for n, name in enumerate(_MONTHS, 1)) * flags(ops, begun <= 1)
    named = ops.mod(ops.max(ops.sign(months) * ops.cumsum(letters, 1) * 16 + months, 1), 16)

    def says(letter: str) -> Any:
        """Whether am or pm, with or without dots, follows a number."""
        is_plain = at(within(lower, "m", "m"), 1) * (1 - at(letters, 2))
        follows = ops.maximum(at(digits, -1), at(digits, -2) * (1 - at(letters, -1)))
        found = within(lower, letter, letter) * is_plain + starts(f"{letter}.m")
        return ops.max(found * follows, 1) > 0

    a, b, c, d, e = map(number, range(1, 6))
    in_order = (c, b, a, d, e) if day_first else (c, a, b, d, e)
    year, month, day, hour, minute = (
        ops.where(named > 0, by_name, ops.where(a > 31, year_first, otherwise))
        for by_name, year_first, otherwise in zip(
            (b, named, a, c, d), (a, b, c, d, e), in_order, strict=True
        )
    )
    # A year and a month stand for the first day of that month.
    parts = ops.max(begun, 1) + ops.sign(named)
    lacks_day = ops.logical_and(ops.equal(parts, 2), ops.maximum(a, b) > 999)
    year = ops.where(lacks_day, ops.maximum(a, b), year)
    month = ops.where(lacks_day, named + ops.minimum(a, b), month)
    day = ops.where(lacks_day, day * 0 + 1, day * flags(ops, parts > 2))
    year = year + 1900 * flags(ops, year < 100) + 100 * flags(ops, year < 69)
    hour = ops.where(says("a"), ops.mod(hour, 12), hour)
    hour = ops.where(says("p"), ops.mod(hour, 12) + 12, hour)
    day = day * flags(ops, ops.logical_and(minute < 60, hour * 60 + minute <= 24 * 60))
    return dates.features(ops, year, month, day, (hour + minute / 60) / 24)
