"""Parsers of flag values, from text or Python. Each raises ValueError with its rule."""

import ast
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from trainer.base import stores
from trainer.base.errors import suggest

Parser = Callable[[Any], Any]
_LARGEST = 3.4e38  # that a float32 holds


def text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value or "\n" in value:
        raise ValueError("it needs one line of text.")
    return value


def path(value: Any) -> str:
    """Of a file or a folder to write. A `Path` has only one slash left after a URL's scheme."""
    if re.match(r"[A-Za-z][\w+.-]+:/" + "/" * isinstance(value, str), text(value)):
        raise ValueError(
            "it is a URL, and only a run's own folder may be one: a string that begins with s3://, "
            "gs:// or az://, and has no password. Name a local path, or mount the bucket."
        )
    return text(value)


def run_folder(value: Any) -> str:
    return text(value) if stores.is_url(value) else path(value)


def boolean(value: Any) -> bool:
    spelled = str(value).lower()
    if spelled not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError("it must be true or false.")
    return spelled in ("true", "on", "yes", "1")


def integer(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(value: Any) -> int:
        number = _as_float(value)
        if isinstance(value, bool) or not number.is_integer():
            raise ValueError("it must be a whole number.")
        if not least <= number <= most:
            raise ValueError(
                f"it must be at least {least}." if number < least else f"it must be at most {most}."
            )
        return int(number)

    return parse


def number(
    least: float = 0,
    most: float = math.inf,
    *,
    open_low: bool = False,
    open_high: bool = False,
    unbounded: bool = False,
) -> Parser:
    """It must fit a float32, unless it is a limit that is `unbounded`, where more means never."""
    rule = f"{'above' if open_low else 'at least'} {least:g}"
    if most < math.inf:
        rule += f" and {'below' if open_high else 'at most'} {most:g}"

    def parse(value: Any) -> float:
        found = _as_float(value)
        on_open_end = (open_low and found == least) or (open_high and found == most)
        if not math.isfinite(found) or not least <= found <= most or on_open_end:
            raise ValueError(f"it must be a number {rule}.")
        if found > _LARGEST and not unbounded:
            raise ValueError(f"it must be at most {_LARGEST:g}, which is all that float32 holds.")
        return found

    return parse


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


positive = number(open_low=True)
seconds = number(open_low=True, unbounded=True)
fraction = number(0, 1, open_high=True)


def choice(*valid: str) -> Parser:
    def parse(value: Any) -> str:
        if value not in valid:
            raise ValueError(f"there is no such value. {suggest(str(value), valid)}")
        return value

    parse.valid = valid  # type: ignore[attr-defined]
    return parse


def name_or_reference(*valid: str) -> Parser:
    """One of `valid`, or FILE.py:NAME, or MODULE:NAME."""

    def parse(value: Any) -> str:
        name = text(value)
        if name.endswith(".py"):
            raise ValueError(f"name the function too, as in {name}:build.")
        if name not in valid and not re.fullmatch(r".+:\w+", name):
            raise ValueError(f"it is unknown. {suggest(name, valid)} Your own is FILE.py:NAME.")
        return name

    parse.valid = (*valid, "FILE.py:NAME")  # type: ignore[attr-defined]
    return parse


def listed(item: Parser) -> Parser:
    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",")] if value else []
        return tuple(map(item, value if isinstance(value, list | tuple) else [value]))

    return parse


def keywords(value: Any) -> Mapping[str, Any]:
    """`key=value,...`, where a value is a Python literal or else text."""
    if isinstance(value, Mapping):
        found = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in value.items()}
        if any(literal(repr(item)) != item for item in found.values()):
            raise ValueError(
                "values must be numbers, text, or lists of them, so that a flagfile can hold them."
            )
        return MappingProxyType(found)
    found = {}
    # A comma starts a new pair only outside brackets and quotes, and before `key=`.
    for pair in split_outside_brackets(value, r",\s*(?=\w+\s*=)") if value else []:
        key, equals, item = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise ValueError(f"{pair!r} is not of the form key=value.")
        if key in found:
            raise ValueError(f"{key} is given twice.")
        found[key] = literal(item)
    return MappingProxyType(found)


def class_weights(value: Any) -> Mapping[str, float]:
    """`CLASS=WEIGHT,...`, or a dict. A class is a name or a number, and becomes text."""
    if isinstance(value, Mapping):
        pairs = [(_class_name(key), weight) for key, weight in value.items()]
    elif isinstance(value, str):
        pairs = _class_pairs(value)
    else:
        raise ValueError("write CLASS=WEIGHT,... as in 0=1,1=5, or pass a dict.")
    found: dict[str, float] = {}
    for name, weight in pairs:
        if name in found:
            raise ValueError(f"class {name} is given twice.")
        try:
            found[name] = number()(weight)
        except ValueError:
            raise ValueError(
                f"the weight of class {name} must be a number, at least 0 and below 3e38."
            ) from None
    return MappingProxyType(found)


def _class_pairs(source: str) -> list[tuple[str, str]]:
    """A name may hold = and commas, as `<=50K` does. A weight holds neither."""
    pairs, rest = [], source.strip()
    while rest:
        match = re.match(r"([^\s=,].*?)=([^=,]*)(?:,|$)\s*", rest)
        if not match:
            raise ValueError(f"{rest!r} is not of the form CLASS=WEIGHT.")
        pairs.append((match[1].strip(), match[2]))
        rest = rest[match.end() :]
    return pairs


def _class_name(key: Any) -> str:
    if isinstance(key, numbers.Real) and _as_float(key).is_integer():
        return str(int(float(key)))
    if not isinstance(key, str) or _class_pairs(f"{key}=1") != [(key, "1")]:
        raise ValueError(f"{key!r} cannot name a class in a flagfile. Give the class's number.")
    return str(key)


def split_outside_brackets(source: str, separator: str) -> list[str]:
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"""'[^']*'|"[^"]*"|[([{{]|[)\]}}]|(?P<cut>{separator})""", source):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token["cut"] and depth == 0:
            parts.append(source[start : token.start()])
            start = token.end()
    return [*parts, source[start:]]


def literal(source: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    if source.lower() in words:
        return words[source.lower()]
    try:
        return ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return source


def step_ranges(value: Any) -> str:
    spelled = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    ranges(spelled)
    return spelled


def ranges(spelled: str) -> list[range]:
    """The steps that `10`, `10-12`, `10,500` or `all` stand for."""
    if spelled == "all":
        return [range(1, 2**62)]
    found = []
    for part in spelled.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise ValueError("write 10, 10-12, 10,500 or all. Steps count from 1.")
        found.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return found


def address(value: Any) -> str:
    host, _, port = text(value).rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 65536:
        raise ValueError(f"{value!r} is not of the form HOST:PORT.")
    return value


def spell(value: Any) -> str:
    """A value as the text that parses back to it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        plain = lambda v: isinstance(v, str) and literal(v) == v and re.fullmatch(r"[\w./:-]+", v)  # noqa: E731
        return ",".join(f"{key}={v if plain(v) else repr(v)}" for key, v in value.items())
    if isinstance(value, tuple | list):
        return ",".join(map(spell, value))
    return str(value)
