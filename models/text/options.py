"""Checks the values of the text models' --model_args."""

from typing import Any

from trainer import UsageError

_MOST = {
    "max_words": 1 << 16,
    "buckets": 1 << 30,
    "dim": 1 << 14,
    "ngrams": 5,
    "max_vectors": 1 << 30,
    "hidden": 1 << 16,
    "layers": 1 << 10,
    "heads": 1 << 10,
    "width": 1 << 16,
}


def checked(**options: Any) -> dict[str, Any]:
    """The options that were given."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in _MOST:
            _whole(name, value)
    rate = given.get("embedding_rate", 1)
    if type(rate) not in (int, float) or not 0 < rate < 1e38:
        raise UsageError(
            f"--model_args: embedding_rate={rate} must be a number above 0 and below 1e38."
        )
    return given


def widths(hidden: Any) -> tuple[int, ...]:
    if hidden in (0, None):
        return ()
    listed = hidden if isinstance(hidden, list | tuple) else [hidden]
    return tuple(_whole("hidden", width) for width in listed)


def fraction(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1:
        raise UsageError(f"--model_args: {name}={value} must be at least 0 and below 1.")
    return float(value)


def _whole(name: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MOST[name]:
        raise UsageError(
            f"--model_args: {name}={value} must be a whole number from 1 to {_MOST[name]:,}."
        )
    return value
