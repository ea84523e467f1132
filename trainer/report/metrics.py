"""Chooses the report's charts from the records of metrics.jsonl."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from trainer.report.curves import Chart, Series

_SPLITS = {"validation": "validation", "eval": "test"}
_NOT_DRAWN = (
    "step",
    "epoch",
    "train_seconds",
    "examples",
    "examples_per_second",
    "tokens_per_second",
    "flops_per_second",
    "mfu",
)
# The ends of their names, which a phase's name may begin.
_NORMS = {
    "gradient_norm": "gradient norm",
    "layer_gradient_norms": "gradient norm by layer",
    "layer_update_norms": "update norm by layer",
}
_OF_THE_RUN = {
    "learning_rate": "Learning rate",
    "loss_scale": "Loss scale",
    "skipped_steps": "Skipped steps",
    "step_ms": "Step time, ms",
    "peak_memory_mb": "Peak host memory, MB",
    "gpu_peak_memory_mb": "Peak GPU memory, MB",
    "gpu_utilization": "GPU utilisation, %",
}


def charts(records: Iterable[Mapping[str, Any]]) -> list[Chart]:
    """The task's metrics, each with a line for every split that has it, then the run's own."""
    points: dict[str, dict[str, array]] = defaultdict(lambda: defaultdict(lambda: array("d")))

    def add(name: str, line: str, step: int, value: Any) -> None:
        if name not in _NOT_DRAWN and isinstance(value, (int, float)):
            points[name][line].extend((step, value))

    for record in records:
        for key, value in record.items():
            if not isinstance(value, dict):
                add(key, "train", record["step"], value)
                continue
            for inner, each in value.items():  # a split's metrics, or a figure for each GPU
                split = key.removeprefix("eval_") if key.startswith("eval_") else _SPLITS.get(key)
                name, line = (inner, split) if split else (key, inner)
                add(name, line, record["step"], each)

    names = [name for name in points if name not in _OF_THE_RUN]
    names.sort(key=lambda name: bool(_norm_title(name)))
    return [
        Chart(
            _OF_THE_RUN.get(name) or _norm_title(name) or name,
            "step",
            [Series(line, pairs[::2], pairs[1::2], line) for line, pairs in points[name].items()],
            logarithmic=bool(_norm_title(name)),
        )
        for name in names + [name for name in _OF_THE_RUN if name in points]
    ]


def _norm_title(name: str) -> str:
    for ending, words in _NORMS.items():
        if f"_{name}".endswith(f"_{ending}"):
            phase = name.removesuffix(ending).removesuffix("_")
            return f"{phase}: {words}" if phase else words.capitalize()
    return ""
