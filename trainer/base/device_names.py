"""Device names. Ours are short, as in `GPU:0`; TensorFlow accepts them as they are."""

import re
from typing import Any, NamedTuple

HOST = "CPU:0"

_SPELLINGS = re.compile(
    r"(?:/job:\w+)?(?:/replica:\d+)?(?:/task:\d+)?/?(?:(?:physical_)?device:)?(cpu|gpu)(?::(\d+))?",
    re.IGNORECASE,
)


def short(name: Any) -> str:
    """`GPU:0` for `/gpu:0`, `gpu`, `/device:GPU:0` or the fully qualified name."""
    match = _SPELLINGS.fullmatch(str(name).strip())
    if not match:
        raise ValueError(f"{name!r} is not a device. Write CPU:0, GPU:1, /gpu:0 or /device:GPU:0.")
    return f"{match[1].upper()}:{int(match[2] or 0)}"


def kind(name: str) -> str:
    return short(name).partition(":")[0]


def index(name: str) -> int:
    return int(short(name).partition(":")[2])


class Rule(NamedTuple):
    """One rule of `--place`."""

    pattern: str
    device: str


def rules(value: Any) -> tuple[str, ...]:
    """Parses `PATTERN=DEVICE,...`, or a dict of the same, to rules with short device names."""
    if isinstance(value, dict):
        value = [f"{pattern}={device}" for pattern, device in value.items()]
    parts = value.split(",") if isinstance(value, str) else value
    return tuple("=".join(rule(part)) for part in parts if part)


def rule(spelled: str) -> Rule:
    pattern, _, device = spelled.rpartition("=")
    if not pattern.strip():
        raise ValueError(f"{spelled!r} is not of the form PATTERN=DEVICE.")
    return Rule(pattern.strip(), short(device))
