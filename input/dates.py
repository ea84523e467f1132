"""Dates as numbers. `ops` is NumPy or `keras.ops`, so training and exports share the arithmetic.

A date's text is given as the codes of its characters, because a .keras file has no op for strings.
"""

import math
import re
from typing import Any

import numpy as np

WIDTH = 64  # The characters that are looked at.
FEATURES = 7
_LONGEST_SHIFT = 3
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_SPELLINGS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d",
    rf"([a-z]+,? )?(\d\d?[a-z.]*[- /]{_MONTH}|{_MONTH} \d\d?[a-z]*),?[- /](\d\d){{1,2}}",
)
_OF_A_MONTH = rf"\d{{4}}[-/]\d\d|\d\d?/\d{{4}}|{_MONTH},?[- ]\d{{4}}"
PATTERN = re.compile(
    rf"({'|'.join(_SPELLINGS)})((,| at)?[ T]\d\d?[:.]\d\d.*)?|{_OF_A_MONTH}", re.IGNORECASE
)


def codes_of(texts: Any) -> np.ndarray:
    codes = np.asarray(texts, f"U{WIDTH}").view(np.uint32).reshape(-1, WIDTH)
    longest = np.flatnonzero(codes.any(0)).max(initial=_LONGEST_SHIFT) + 1
    return np.where(codes < 128, codes, 0)[:, :longest].astype(np.float64)


def of_text(ops: Any, codes: Any, day_first: bool) -> Any:
    """The features of dates that start with the year, name their month, or are in this order."""

    def within(values: Any, first: str, last: str) -> Any:
        return _flags(ops, ops.logical_and(values >= ord(first), values <= ord(last)))

    def at(values: Any, offset: int) -> Any:
        """For each place, what stands so many places after it."""
        return ops.pad(values, [(0, 0), (_LONGEST_SHIFT,) * 2])[
            :, _LONGEST_SHIFT + offset : offset - _LONGEST_SHIFT or None
        ]

    digits, lower = within(codes, "0", "9"), codes + 32 * within(codes, "A", "Z")
    letters = within(lower, "a", "z")
    begun = ops.cumsum(digits * (1 - at(digits, -1)), 1)  # How many numbers, up to each place.

    def number(field: int) -> Any:
        own = _flags(ops, ops.equal(begun, field)) * digits
        places = ops.sum(own, 1, keepdims=True) - ops.cumsum(own, 1)
        return ops.round(ops.sum(own * (codes - 48) * ops.exp(places * math.log(10)), 1))

    # The first three characters of each word, as one number.
    words = (lower * 128**2 + at(lower, 1) * 128 + at(lower, 2)) * letters * (1 - at(letters, -1))

    def starts(word: str) -> Any:
        return _flags(ops, ops.equal(words, sum(ord(c) * 128**n for n, c in enumerate(word[::-1]))))

    # The month is named before the year, and after a weekday that may look like one, as Mardi does.
    months = sum(starts(name) * n for n, name in enumerate(_MONTHS, 1)) * _flags(ops, begun <= 1)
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
    day = ops.where(lacks_day, day * 0 + 1, day * _flags(ops, parts > 2))
    year = year + 1900 * _flags(ops, year < 100) + 100 * _flags(ops, year < 69)
    hour = ops.where(says("a"), ops.mod(hour, 12), hour)
    hour = ops.where(says("p"), ops.mod(hour, 12) + 12, hour)
    day = day * _flags(ops, ops.logical_and(minute < 60, hour * 60 + minute <= 24 * 60))
    return _features(ops, year, month, day, (hour + minute / 60) / 24)


def of_number(ops: Any, values: Any) -> Any:
    """The features of dates that are written as 20240131."""
    year, month = ops.floor(values / 10000), ops.mod(ops.floor(values / 100), 100)
    return _features(ops, year, month, ops.mod(values, 100), values * 0)


def _features(ops: Any, year: Any, month: Any, day: Any, time: Any) -> Any:
    """Days since 1970, and the places in the year, the week and the day. NaN if it is no date."""
    days = _days(ops, year, month, day)
    turns = [(month - 1 + (day - 1) / 31) / 12, ops.mod(days, 7) / 7, time]
    waves = [wave(turn * math.tau) for turn in turns for wave in (ops.sin, ops.cos)]
    is_date = ops.logical_and(ops.abs(month - 6.5) < 6, day > 0)
    is_date = ops.logical_and(is_date, days < _days(ops, year, month + 1, 1))
    is_date = ops.logical_and(is_date, ops.abs(year - 2000) < 400)
    found = ops.stack([days + time, *waves], 1)
    return ops.where(ops.expand_dims(is_date, 1), found, math.nan)


def _days(ops: Any, year: Any, month: Any, day: Any) -> Any:
    """Since 1970. Month 13 is the next January."""
    since = year - _flags(ops, month <= 2)  # A year from March has its leap day last.
    days = 365 * since + ops.floor(since / 4) - ops.floor(since / 100) + ops.floor(since / 400)
    return days + ops.floor((153 * ops.mod(month + 9, 12) + 2) / 5) + day - 719469


def _flags(ops: Any, condition: Any) -> Any:
    return condition.astype(np.float64) if ops is np else ops.cast(condition, "float64")
