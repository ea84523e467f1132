"""Tells the words that stand for a missing value from the classes that are spelt alike."""

from .table_numbers import MISSING, is_missing

GAPS = {"?", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f"}


def words_for_gaps(cells: list[str]) -> set[str]:
    """The words that mean "not known" among these labels. `none` or `NA` may be a class."""
    others = {cell for cell in cells if not is_missing(cell)}
    if others and {cell.lower() for cell in others} <= _ANSWERS:
        return {spell(word) for word in MISSING for spell in (str, str.upper, str.title)} | GAPS
    is_codes = len(others) > 2 and all(len(cell) == 2 and cell.isupper() for cell in others)
    is_signs = len(others) > 2 and not any(cell.isalnum() or len(cell) > 1 for cell in others)
    return GAPS - {word for word, is_class in (("NA", is_codes), ("?", is_signs)) if is_class}
