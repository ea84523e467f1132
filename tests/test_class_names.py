import io
import sys

import pytest

from trainer.assembly.overview import _classes_in_words


@pytest.mark.parametrize(
    ("names", "line"),
    [
        (("cat", "big, bad", "two\nlines", "猫"), r"4: cat, 'big, bad', 'two\nlines', \u732b"),
        (tuple(map(str, range(1000))), "1,000: 0 to 999"),
        (tuple("abcdefghijklmnopqrstuvwxyz"), f"26: {', '.join('abcdefghijklmnopqrst')}, ..."),
    ],
)
def test_class_names_take_one_line_that_any_terminal_can_show(names, line, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert _classes_in_words(names) == line
