"""The search space that `--vary` describes, and its points."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainer.base.errors import UsageError
from trainer.config.values import split_outside_brackets

Point = dict[str, str]  # flags as text; `default` stands for a flag that is not passed
DEFAULT = "default"
MOST_POINTS = 10_000
_RANGE = re.compile(r"(uniform|loguniform|int|logint)\((.*)\)")
_FORM = 'Write --vary="learning_rate=0.01|0.1; towers=1|2", in quotes.'


@dataclass(frozen=True)
class Choices:
    name: str
    values: tuple[Point, ...]  # each sets `name`, and any flags that are tied to that value

    def names(self) -> set[str]:
        return {name for value in self.values for name in value}

    def at(self, share: float) -> Point:
        return self.values[int(share * len(self.values))]


@dataclass(frozen=True)
class Range:
    name: str
    low: float
    high: float
    log: bool
    whole: bool

    def names(self) -> set[str]:
        return {self.name}

    def at(self, share: float) -> Point:
        """The value with this share of the distribution below it."""
        low, high = self.low, self.high + self.whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        if self.whole:
            return {self.name: str(int(min(math.floor(value), self.high)))}
        # Three digits, of the value or of a narrow range's width, keep names and tables short.
        scale = min(value, high - low) if self.log else high - low
        value = round(value, 2 - math.floor(math.log10(scale / (1 if self.log else 2))))
        return {self.name: repr(min(max(value, low), high))}


Axis = Choices | Range


def parse(spelled: str) -> list[Axis]:
    axes = [_axis(part) for part in split_outside_brackets(spelled, ";") if part.strip()]
    if not axes:
        raise UsageError(f"--vary names no flag. {_FORM}")
    for left, right in itertools.combinations(axes, 2):
        if shared := left.names() & right.names():
            raise UsageError(f"--vary sets {min(shared)} twice. List its values in one place.")
    return axes


def grid(axes: Sequence[Axis]) -> list[Point]:
    lists = []
    for axis in axes:
        if isinstance(axis, Range):
            raise UsageError(
                f"--vary gives {axis.name} a range, which has no grid. "
                "Say how many points to draw, as in --trials=20."
            )
        lists.append(axis.values)
    if (size := math.prod(map(len, lists))) > MOST_POINTS:
        raise UsageError(f"This grid has {size:,} points. Draw some of them with --trials.")
    return [_joined(parts) for parts in itertools.product(*lists)]


def draw(axes: Sequence[Axis], trials: int, seed: int) -> list[Point]:
    """Distinct points. Only `random()` is used, as Python keeps it the same in every release."""
    generator = random.Random(seed)
    found: dict[str, Point] = {}
    for _ in range(1000 + 100 * trials):
        point = _joined(axis.at(generator.random()) for axis in axes)
        found[repr(point)] = point
        if len(found) == trials:
            return list(found.values())
    raise UsageError(
        f"--trials={trials}: only {len(found)} different points were found in this space. "
        "Ask for fewer, or drop --trials to run a whole grid."
    )


def label(point: Point) -> str:
    return " ".join(f"{name}={value}" for name, value in point.items())


def _joined(parts: Iterable[Point]) -> Point:
    return {name: value for part in parts for name, value in part.items()}


def _axis(spelled: str) -> Axis:
    name, rest = _pair(spelled)
    parts = [part.strip() for part in split_outside_brackets(rest, r"\|")]
    ranges = [match for part in parts if (match := _RANGE.fullmatch(part))]
    if ranges and len(parts) > 1:
        raise UsageError(f"--vary: {name} has a range among its values. Give a range or a list.")
    if ranges:
        return _range(name, *ranges[0].groups())
    if len(parts) == 1:
        raise UsageError(
            f"--vary: {name} has the one value {rest!r}. Put | between values and ; between "
            "flags, or give a range: uniform(A,B), loguniform(A,B), int(A,B) or logint(A,B)."
        )
    return Choices(name, tuple(_value(name, part) for part in parts))


def _value(name: str, spelled: str) -> Point:
    own, *tied = split_outside_brackets(spelled, r"&(?=\s*[\w.]+\s*=)")
    pairs = [(name, own.strip()), *map(_pair, tied)]
    if len(dict(pairs)) < len(pairs):
        raise UsageError(f"--vary: {spelled!r} sets a flag twice. Set it once.")
    for key, value in pairs:
        if not value:
            raise UsageError(
                f"--vary: {key} has an empty value. Write `{DEFAULT}` to leave the flag out."
            )
    return dict(pairs)


def _pair(spelled: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*-*(\w+(?:\.\w+)?)\s*=(.*)", spelled)
    if not match:
        raise UsageError(f"--vary: {spelled.strip()!r} is not of the form FLAG=VALUES. {_FORM}")
    return match[1], match[2].strip()


def _range(name: str, kind: str, ends: str) -> Range:
    log, whole = kind.startswith("log"), kind.endswith("int")
    try:
        low, high = map(float, ends.split(","))
    except ValueError:
        low = high = math.nan
    fits = math.isfinite(high - low) and low < high and (low > 0 or not log)
    if not fits or (whole and not (low.is_integer() and high.is_integer())):
        raise UsageError(
            f"--vary: {name}={kind}({ends}) needs two {'whole ' * whole}numbers"
            f"{' above 0' * log}, the lower first."
        )
    return Range(name, low, high, log, whole)
