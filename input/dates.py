"""Dates as numbers. dateutil reads their texts, and exports have `serving/date_ops.py` for that.

`ops` is NumPy or `keras.ops`, so training and exports share the arithmetic.
"""

import datetime
import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from dateutil import parser

FEATURES = 7
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_SPELLINGS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d",
    rf"(\d\d?[a-z.]*[- /]{_MONTH}|{_MONTH} \d\d?[a-z]*),?[- /](\d\d){{1,2}}",
)
# What counts as a date. The library would make one of `5`, `May` or `18.00` too.
_DATE = re.compile(
    rf"([a-z]+,? )??(?P<day>{'|'.join(_SPELLINGS)})"
    r"((,| at)?[ T](?P<time>\d\d?[:.]\d\d)([:.][\d.]+)?\s?(?P<half>[ap]\.?m\b)?.*)?"
    rf"|(?P<month>\d{{4}}[-/]\d\d|\d\d?/\d{{4}}|{_MONTH},?[- ]\d{{4}})",
    re.IGNORECASE,
)
_NO_DAY = (math.nan,) * 3
_FIRST_OF_A_MONTH = datetime.datetime(2000, 1, 1)


class _FixedCentury(parser.parserinfo):
    """The library's own century for a year of two digits moves with today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 else year + (2000 if year < 69 else 1900)


_PARSER = parser.parser(_FixedCentury())


def of_texts(texts: Iterable[str], day_first: bool) -> np.ndarray:
    """The features of dates that start with the year, name their month, or are in this order."""

    def parts(text: str) -> tuple[float, ...]:
        if not (found := _DATE.fullmatch(text.strip())):
            return (*_NO_DAY, 0)
        day, time, half, month = found.group("day", "time", "half", "month")
        return (*_day(day or month, day_first, bool(day)), _time(time, half) if time else 0)

    return features(np, *np.array([*map(parts, texts)], np.float64).reshape(-1, 4).T)


@functools.lru_cache(1 << 16)
def _day(text: str, day_first: bool, has_day: bool) -> tuple[float, ...]:
    """The library swaps a day and a month that are impossible as they stand, which is no date."""
    numbers = [*map(int, re.findall(r"\d+", text))]
    starts_with_year = numbers[0] > 31
    try:
        found = _PARSER.parse(text, _FIRST_OF_A_MONTH, dayfirst=day_first and not starts_with_year)
    except (ValueError, OverflowError):
        return _NO_DAY
    day = numbers[0 if len(numbers) < 3 else 2 if starts_with_year else 0 if day_first else 1]
    if found.day != (day if has_day else 1):
        return _NO_DAY
    return found.year, found.month, found.day


@functools.lru_cache(1 << 14)
def _time(text: str, half: str | None) -> float:
    """As a share of the day."""
    if (text := text.replace(".", ":")) == "24:00":
        return 1
    try:
        found = _PARSER.parse(f"{text} {half[0]}m" if half else text)
    except ValueError:
        return math.nan
    return (found.hour + found.minute / 60) / 24


def of_number(ops: Any, values: Any) -> Any:
    """The features of dates that are written as 20240131."""
    year, month = ops.floor(values / 10000), ops.mod(ops.floor(values / 100), 100)
    return features(ops, year, month, ops.mod(values, 100), values * 0)


def features(ops: Any, year: Any, month: Any, day: Any, time: Any) -> Any:
    """Days since 1970, and the places in the year, the week and the day. NaN if it is no date."""
    days = _days(ops, year, month, day)
    turns = [(month - 1 + (day - 1) / 31) / 12, ops.mod(days, 7) / 7, time]
    waves = [wave(turn * math.tau) for turn in turns for wave in (ops.sin, ops.cos)]
    is_date = ops.logical_and(ops.abs(month - 6.5) < 6, day > 0)
    is_date = ops.logical_and(is_date, days < _days(ops, year, month + 1, 1))
    is_date = ops.logical_and(is_date, ops.abs(year - 2000) < 400)
    is_date = ops.logical_and(is_date, time >= 0)
    found = ops.stack([days + time, *waves], 1)
    return ops.where(ops.expand_dims(is_date, 1), found, math.nan)


def _days(ops: Any, year: Any, month: Any, day: Any) -> Any:
    """Since 1970. Month 13 is the next January."""
    since = year - flags(ops, month <= 2)  # A year from March has its leap day last.
    days = 365 * since + ops.floor(since / 4) - ops.floor(since / 100) + ops.floor(since / 400)
    return days + ops.floor((153 * ops.mod(month + 9, 12) + 2) / 5) + day - 719469


def flags(ops: Any, condition: Any) -> Any:
    """1 where it holds, and else 0, in float64."""
    return condition.astype(np.float64) if ops is np else ops.cast(condition, "float64")
