"""Chooses a table's input and label columns, by flag, as in training, or where it is obvious."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from trainer.base.errors import UsageError

from . import naming
from .request import Layout, Request, listed
from .table_header import TEXT_NAMES, Head, is_categorical, is_numeric
from .table_numbers import is_missing


@dataclass(frozen=True)
class Columns:
    """Every column's name, and the positions of those in use."""

    names: list[str]
    inputs: list[int]
    texts: list[int]  # The inputs that are not numbers.
    label: int | None
    blank: list[int]  # Columns with no name and, so far, no content.


def choose(path: Path, head: Head, request: Request, like: Layout | None) -> Columns:
    given = [cell.strip() for cell in head.header[1][: head.width]] if head.header else []
    given = [given[0].lstrip("# "), *given[1:]] if given else [""] * head.width
    before = like if like and like.get("format") == "table" else {}
    if head.header and not before.get("header"):
        before = {}  # The training file had no names to look for.
    names = _names(path, given, head, before)
    blank = [i for i, name in enumerate(given) if not name and not any(head.cells(i))]

    def position(wanted: str, flag: str) -> int:
        if wanted not in names and wanted.isdecimal() and 1 <= int(wanted) <= head.width:
            return int(wanted) - 1
        if not head.header and not before and wanted not in names:
            raise UsageError(
                f"{flag}={wanted}: {path} seems to have no header. Count its columns from 1 to "
                f"{head.width}, or add --dataset_args=header=true."
            )
        return names.index(naming.find(wanted, names, flag, path))

    inputs = [position(name, "--input_columns") for name in request.input_columns]
    if len(set(inputs)) < len(inputs):
        raise UsageError(f"--input_columns={','.join(request.input_columns)} names a column twice.")
    if before and (not inputs or {names[i] for i in inputs} == set(before["columns"])):
        alone = head.width == len(before["columns"]) == 1
        inputs = [0] if alone else [position(n, "The model's inputs") for n in before["columns"]]
    others = [
        i
        for i in range(head.width)
        if i not in inputs and i not in blank and not _is_id(names[i], given[i], head, i)
    ]
    if like is not None:
        label = _label_of_new_file(head, names, others, request, like)
    elif request.unlabelled:
        label = _named_label(names, others)  # Looked up only to keep it out of the inputs.
    elif request.label_column:
        label = position(request.label_column, "--label_column")
        if label in inputs:
            raise UsageError(f"--label_column={request.label_column} is in --input_columns too.")
    else:
        label = _obvious_label(path, head, names, others)
    inputs = inputs or _obvious_inputs(
        path, head, names, [i for i in others if i != label], request
    )
    if like is None and (empty := [i for i in inputs if not any(head.cells(i))]):
        raise UsageError(
            f"{path}: the column {names[empty[0]]} is empty. Choose others with --input_columns."
        )
    if request.unlabelled or (like and label is not None and _is_unfilled(head, label, like)):
        label = None
    return Columns(names, inputs, _texts(head, names, inputs, request, like), label, blank)


def _names(path: Path, given: list[str], head: Head, before: Layout) -> list[str]:
    if before and not head.header:
        without_label = [name for name in before["names"] if name != before["label"]]
        for names in (before["names"], before["columns"], without_label):
            if len(names) == head.width:
                return names
        raise UsageError(
            f"{path} has {head.width} columns and no header; the training file had "
            f"{len(before['names'])} ({listed(before['names'])}). Give it the same ones."
        )
    names = [name or (f"column {i}" if head.header else str(i)) for i, name in enumerate(given, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    return names


def _label_of_new_file(
    head: Head, names: list[str], among: list[int], request: Request, like: Layout
) -> int | None:
    wanted = {naming.key(name) for name in (request.label_column, like.get("label")) if name}
    if hits := [i for i in among if naming.key(names[i]) in wanted]:
        return hits[0]
    if (label := _named_label(names, among)) is not None:
        return label
    if like.get("header") is False and len(among) == len(like["names"]) and like["label"]:
        return like["names"].index(like["label"])
    return None


def _is_unfilled(head: Head, label: int, like: Layout) -> bool:
    """Whether a label column is only a placeholder, as in a file that awaits predictions."""
    return all(is_missing(c) and c not in like.get("class_names", ()) for c in head.cells(label))


def _is_id(name: str, given: str, head: Head, column: int) -> bool:
    if naming.key(name) in naming.ID_NAMES or (head.header and column == 0 and not given):
        return True
    if not head.header or not (naming.key(name).endswith("_id") or name.endswith(("Id", "ID"))):
        return False
    return len(set(head.cells(column))) == len(head.body)


def _named_label(names: list[str], among: list[int]) -> int | None:
    name = naming.obvious([names[i] for i in among], naming.LABEL_NAMES)
    return None if name is None else names.index(name)


def _obvious_label(path: Path, head: Head, names: list[str], among: list[int]) -> int:
    if (label := _named_label(names, among)) is not None:
        return label
    words = [i for i in among if not is_numeric(head.cells(i))]
    few = [i for i in among if is_categorical(head.cells(i))]
    text = naming.obvious([names[i] for i in words], TEXT_NAMES)
    if len(among) == 2 and text:
        return next(i for i in among if names[i] != text)
    if len(among) == 1 and few and head.width > 1:
        return few[0]
    if len(among) == 2 and len(few) == 1 and set(among) - set(few) <= set(words):
        return few[0]  # A text and its class.
    if len(words) == 1 and words[0] in few and words[0] in (among[0], among[-1]) and len(among) > 2:
        return words[0]  # Measurements, and the name of what was measured.
    raise UsageError(
        f"{path} has the columns {_shown(head, names)}. Name the labels with --label_column, or "
        "pass --label_column=none."
    )


def _obvious_inputs(
    path: Path, head: Head, names: list[str], among: list[int], request: Request
) -> list[int]:
    words = [i for i in among if not is_numeric(head.cells(i))]
    if len(among) == 1 or (among and (not words or request.dataset_args.get("inputs"))):
        return among
    if text := naming.obvious([names[i] for i in words], TEXT_NAMES):
        return [names.index(text)]
    if not words:
        raise UsageError(f"{path} has only {_shown(head, names)}: no column is left as an input.")
    raise UsageError(
        f"{path} has the columns {_shown(head, names)}, of which {names[words[0]]} is not numbers "
        f"(line {head.body[0][0]} has {head.cells(words[0])[0][:40]!r}). Choose the inputs with "
        "--input_columns."
    )


def _texts(
    head: Head, names: list[str], inputs: list[int], request: Request, like: Layout | None
) -> list[int]:
    if asked := request.choice("inputs", ("text", "numbers")):
        return inputs if asked == "text" else []
    spec = (like or {}).get("inputs")
    if spec and "named" not in spec:
        return inputs if spec["dtype"] == "text" else []
    if spec and like and len(like.get("columns", ())) == len(inputs):
        kinds = [spec["named"][name]["dtype"] for name in like["columns"]]
        return [i for i, kind in zip(inputs, kinds, strict=True) if kind == "text"]
    named = [i for i in inputs if naming.key(names[i]) in TEXT_NAMES[0] and len(inputs) == 1]
    return named or [i for i in inputs if not is_numeric(head.cells(i))]


def _shown(head: Head, names: list[str]) -> str:
    if head.header:
        return listed(names, 12)
    return listed([f"{n} ({cell[:20]!r})" for n, cell in zip(names, head.body[0][1], strict=True)])
