"""Dates as numbers. `ops` is NumPy or `keras.ops`, so training and exports share the arithmetic.

A date's text is given as the codes of its characters, because a .keras file has no op for strings.
"""

import functools
import math
import re
from typing import Any

import numpy as np

WIDTH = 32  # The characters that are looked at.
FEATURES = 7
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_SPELLINGS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d",
    rf"([a-z]+,? )?(\d\d?[a-z.]*[- /]{_MONTH}|{_MONTH} \d\d?[a-z]*),?[- /](\d\d){{1,2}}",
)
PATTERN = re.compile(rf"({'|'.join(_SPELLINGS)})(,?[ T]\d\d?:\d\d.*)?", re.IGNORECASE)


def codes_of(texts: Any) -> np.ndarray:
    codes = np.asarray(texts, f"U{WIDTH}").view(np.uint32).reshape(-1, WIDTH)
    return np.where(codes < 128, codes, 0).astype(np.float64)


def of_text(ops: Any, codes: Any, day_first: bool) -> Any:
    """The features of dates that start with the year, name their month, or are in this order."""
    digits = _flags(ops, ops.logical_and(codes >= 48, codes <= 57))
    after_digit = ops.concatenate([digits[:, :1] * 0, digits[:, :-1]], 1)
    fields = ops.cumsum(digits * (1 - after_digit), 1) * digits

    def number(field: int) -> Any:
        own, value = _flags(ops, ops.equal(fields, field)), (codes - 48)
        places = ops.sum(own, 1, keepdims=True) - ops.cumsum(own, 1)
        return ops.round(ops.sum(own * value * ops.exp(places * math.log(10)), 1))

    lower = codes + 32 * _flags(ops, ops.logical_and(codes >= 65, codes <= 90))
    pairs = lower[:, :-1] * 128 + lower[:, 1:]
    triples = pairs[:, :-1] * 128 + lower[:, 2:]

    def which(words: tuple[str, ...], runs: Any) -> Any:
        """The number, from 1, of the word that each text has; 0 for none."""
        wanted = [functools.reduce(lambda x, y: x * 128 + y, word.encode()) for word in words]
        hits = ops.any(ops.equal(ops.expand_dims(runs, 2), np.array(wanted, np.float64)), 1)
        return ops.max(_flags(ops, hits) * np.arange(1.0, len(words) + 1), 1)

    a, b, c, d, e = map(number, range(1, 6))
    named, half = which(_MONTHS, triples), which(("am", "pm"), pairs)
    in_order = (c, b, a, d, e) if day_first else (c, a, b, d, e)
    year, month, day, hour, minute = (
        ops.where(named > 0, by_name, ops.where(a > 31, year_first, otherwise))
        for by_name, year_first, otherwise in zip(
            (b, named, a, c, d), (a, b, c, d, e), in_order, strict=True
        )
    )
    year = year + 1900 * _flags(ops, year < 100) + 100 * _flags(ops, year < 69)
    hour = ops.where(half > 0, ops.mod(hour, 12) + 12 * (half - 1), hour)
    return _features(ops, year, month, day, (hour + minute / 60) / 24)


def of_number(ops: Any, values: Any) -> Any:
    """The features of dates that are written as 20240131."""
    year, month = ops.floor(values / 10000), ops.mod(ops.floor(values / 100), 100)
    return _features(ops, year, month, ops.mod(values, 100), values * 0)


def _features(ops: Any, year: Any, month: Any, day: Any, time: Any) -> Any:
    """Days since 1970, and the places in the year, the week and the day. NaN if it is no date."""
    since = year - _flags(ops, month <= 2)  # A year from March has its leap day last.
    days = 365 * since + ops.floor(since / 4) - ops.floor(since / 100) + ops.floor(since / 400)
    days = days + ops.floor((153 * ops.mod(month + 9, 12) + 2) / 5) + day - 719469
    turns = [(month - 1 + (day - 1) / 31) / 12, ops.mod(days, 7) / 7, time]
    waves = [wave(turn * math.tau) for turn in turns for wave in (ops.sin, ops.cos)]
    is_date = ops.logical_and(ops.abs(month - 6.5) < 6, ops.abs(day - 16) < 16)
    is_date = ops.logical_and(is_date, ops.abs(year - 2000) < 400)
    found = ops.stack([days + time, *waves], 1)
    return ops.where(ops.expand_dims(is_date, 1), found, math.nan)


def _flags(ops: Any, condition: Any) -> Any:
    return condition.astype(np.float64) if ops is np else ops.cast(condition, "float64")
