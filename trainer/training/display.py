"""What a run prints: its progress and its result."""

import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from trainer.base import console
from trainer.base.console import say
from trainer.training import notebook

_LINE_SECONDS = 5.0  # between plain lines, unless --log_every asks for each


def figures(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:,}"
        if isinstance(value, int)
        else f"{name} {value:.{6 if abs(value) >= 1e4 else 4}g}"
        for name, value in values.items()
        if isinstance(value, int | float)
    )


def result(summary: Mapping[str, Any]) -> None:
    name = "test" if summary["eval_split"] == "test" else "validation"
    scores = (
        f"{name}: {figures(summary['eval'])}"
        if summary["eval"]
        else "no test data (see --test_split)"
    )
    pace = f", {console.rounded(summary['step_ms'])} ms a step" if summary["step_ms"] else ""
    if tokens := summary.get("tokens_per_second"):
        pace += f", {tokens:,} tokens a second"
    if rate := summary.get("flops_per_second"):
        pace += f", {console.flops(rate)}/s"
    if share := summary.get("mfu"):
        pace += f", MFU {share:.1%}"
    line = f"result   step {summary['step']:,} on {summary['dataset']}  {scores}"
    line += f"  ({summary['train_seconds']:.1f} s{pace})"
    if missing := summary.get("stands_in_for"):
        line += f"  NOT {missing}: that needs a network, or its official files in --data_dir"
    say(line)
    if target := summary.get("target"):
        say(
            f"target   accuracy {target['accuracy']:g} at step {target['step']:,}, after "
            f"{target['seconds']:.1f} s"
        )
    if best := summary.get("best"):
        say(
            f"best     {best['metric']} {best['value']:.4g} at step {best['step']:,}; "
            "`--checkpoint=best` opens it"
        )


def _bar(start: int, end: int) -> Any:
    if notebook.is_running() and not console.muted:
        return notebook.Bar(end, start)
    return tqdm(
        total=end,
        initial=start,
        unit="step",
        leave=False,
        disable=console.muted or not sys.stdout.isatty(),
        file=sys.stdout,
        dynamic_ncols=True,
    )


class ProgressDisplay:
    """A bar on a terminal or in a notebook, and plain lines otherwise."""

    def __init__(self, metrics: Sequence[str], start: int, end: int, every_record: bool) -> None:
        self._names, self._total, self._every_record = metrics, end, every_record
        self._last_line = 0.0
        self._bar = _bar(start, end)

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def record(self, record: Mapping[str, Any]) -> None:
        shown = figures(
            {name: record[name] for name in (*self._names, "step_ms") if name in record}
        )
        if record.get("skipped_steps"):
            shown += f"  skipped {record['skipped_steps']}"
        self._bar.set_postfix_str(shown, refresh=False)
        named = [
            (key, key.removeprefix("eval_"))
            for key in record
            if key.startswith("eval_") and isinstance(record[key], dict)
        ]
        for key, name in (("validation", "validation"), ("eval", "test"), *named):
            if key in record:
                scores = {k: v for k, v in record[key].items() if k != "examples"}
                shown += f"  | {name}: {figures(scores)}"
        is_time = self._every_record or time.monotonic() - self._last_line > _LINE_SECONDS
        if named or "eval" in record or "validation" in record or (self._bar.disable and is_time):
            self._last_line = time.monotonic()
            say(f"step {record['step']:>{len(str(self._total))}}/{self._total}  {shown}")

    def close(self) -> None:
        self._bar.close()
