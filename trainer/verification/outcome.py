"""What the check of one way found."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    way: str
    largest: float | None = None  # difference from the baseline, over all steps
    largest_float64: float | None = None
    mismatch: tuple[int, str] | None = None  # the first step and variable
    skipped: str = ""
    notes: list[str] = field(default_factory=list)  # what was changed or left out, to compare


def in_one_line(error: Exception) -> str:
    """Keras puts the cause after a line that only names the layer."""
    lines = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split("\n\n")[:2]
    return f"{type(error).__name__}: {' '.join(' '.join(lines).split())[:160]}"
