"""A progress bar for a notebook: one output of the cell, which is updated in place."""

import sys
import time
from typing import Any

from tqdm import tqdm

from trainer.report.markup import render

_REFRESH_SECONDS = 0.5  # Jupyter drops the output of a kernel that sends too many messages


def is_running() -> bool:
    """Whether this is a Jupyter kernel. IPython in a terminal is not."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Bar:
    """What the display uses of tqdm's. That one needs ipywidgets, or else fills the saved file."""

    disable = False

    def __init__(self, total: int, initial: int) -> None:
        self._total, self._initial, self._done, self._postfix = total, initial, initial, ""
        self._started = self._shown = time.monotonic()
        self._output: Any = None  # made at the first step, so that it follows the opening lines

    def update(self, steps: int) -> None:
        self._done += steps
        if self._output is None or time.monotonic() - self._shown > _REFRESH_SECONDS:
            self._show()

    def set_postfix_str(self, text: str, refresh: bool) -> None:
        self._postfix = text

    def close(self) -> None:
        if self._output is not None and not self.disable:
            self._show()
        self.disable = True

    def _show(self) -> None:
        self._shown = time.monotonic()
        text = tqdm.format_meter(
            self._done,
            self._total,
            self._shown - self._started,
            initial=self._initial,
            bar_format="step {n:,}/{total:,} [{elapsed}<{remaining}]",
        )
        text = f"{text}  {self._postfix}".rstrip()
        bar = render("progress.html", done=self._done, total=self._total, text=text)
        forms = {"text/plain": text, "text/html": str(bar)}
        if self._output is None:
            display = sys.modules["IPython"].display.display
            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)
