"""Chooses a table's input and label columns, by flag, as in training, or where it is obvious."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from trainer.base.errors import UsageError

from . import formats, naming, table_numbers
from .request import Layout, Request, listed
from .table_header import TEXT_NAMES, Head, is_categorical
from .table_numbers import is_missing


@dataclass(frozen=True)
class Columns:
    """Every column's name, and the positions of those in use."""

    names: list[str]
    inputs: list[int]
    texts: list[int]  # The inputs that are not numbers.
    labels: list[int]
    blank: list[int]  # Columns with no name and, so far, no content.
    as_features: bool

    @cached_property
    def numbers(self) -> list[int]:
        texts = set(self.texts)
        return [i for i in self.inputs if i not in texts]


def choose(head: Head, request: Request, like: Layout | None) -> Columns:
    given = [cell.strip() for cell in head.header[1][: head.width]] if head.header else []
    given = [given[0].lstrip("# "), *given[1:]] if given else [""] * head.width
    before = like if like and like.get("format") == "table" else {}
    if head.header and not before.get("header") and not set(before.get("columns", "?")) <= {*given}:
        before = {}  # The training file had no names to look for.
    names = _names(given, head, before)
    positions = {name: i for i, name in enumerate(names)}
    blank = [i for i, name in enumerate(given) if not name and not any(head.cells(i))]

    def position(wanted: str, flag: str) -> int:
        if wanted not in positions and wanted.isdecimal() and 1 <= int(wanted) <= head.width:
            return int(wanted) - 1
        if not head.header and not before and wanted not in positions:
            raise UsageError(
                f"{flag}={wanted}: {head.name} seems to have no header. Count its columns from 1 "
                f"to {head.width}, or add --dataset_args=header=true."
            )
        return positions[naming.find(wanted, positions, flag, head.name)]

    inputs = [position(name, "--input_columns") for name in request.input_columns]
    if len(set(inputs)) < len(inputs):
        raise UsageError(f"--input_columns={','.join(request.input_columns)} names a column twice.")
    if before and (not inputs or {names[i] for i in inputs} >= set(before["columns"])):
        alone = head.width == len(before["columns"]) == 1
        inputs = [0] if alone else [position(n, "The model's inputs") for n in before["columns"]]
    taken = {*inputs, *blank}
    others = [i for i, n in enumerate(names) if i not in taken and not _is_id(n, given[i], head, i)]
    if request.labels_apart:
        labels = []
    elif like is not None:
        labels = _labels_of_new_file(names, others, request, like)
    elif request.unlabelled:  # Looked up only to keep it out of the inputs.
        labels = _named_label(head, names, others)
    elif wanted := request.label_column:
        several = [wanted] if wanted in positions else wanted.split(",")
        labels = list(dict.fromkeys(position(name.strip(), "--label_column") for name in several))
        if set(labels) & set(inputs):
            raise UsageError(f"--label_column={wanted} is in --input_columns too.")
    else:
        labels = _named_label(head, names, others)
        labels = labels or [_remaining_label(head, names, others, has_inputs=bool(inputs))]
    if not inputs and not (others := [i for i in others if i not in labels]):
        raise UsageError(
            f"{head.name} has only {_shown(head, names)}: no column is left as an input."
        )
    categories = {position(n, "--dataset_args=categories") for n in request.names("categories")}
    if like is not None:
        as_features = bool(like.get("as_features"))
    else:
        as_features = request.table_inputs == "features" or bool(categories)
    if not inputs and not as_features:
        inputs = _raw_inputs(head, names, others, request, like)
    inputs, as_features = inputs or others, as_features or not inputs
    if stray := categories - set(inputs) if like is None else ():
        raise UsageError(f"--dataset_args=categories: {names[min(stray)]} is not among the inputs.")
    empty = [i for i in inputs if not any(head.cells(i))]
    if empty and like is None and not as_features:
        raise UsageError(
            f"{head.name}: the column {names[empty[0]]} is empty. Choose others with "
            "--input_columns."
        )
    if request.unlabelled or (like and any(_is_unfilled(head, i, like) for i in labels)):
        labels = []
    texts = _texts(head, names, inputs, request, like, categories if as_features else None)
    return Columns(names, inputs, texts, labels, blank, as_features)


def _names(given: list[str], head: Head, before: Layout) -> list[str]:
    if before and not head.header:
        labels = _label_names(before)
        without_label = [name for name in before["names"] if name not in labels]
        for names in (before["names"], before["columns"], without_label):
            if len(names) == head.width:
                return names
        raise UsageError(
            f"{head.name} has {head.width} columns and no header; the training file had "
            f"{len(before['names'])} ({listed(before['names'])}). Give it the same ones."
        )
    names = [name or (f"column {i}" if head.header else str(i)) for i, name in enumerate(given, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{head.name} has two columns called {twice[0]!r}. Rename one.")
    return names


def _label_names(layout: Layout) -> list[str]:
    label = layout.get("label")
    return label if isinstance(label, list) else [label] if label else []


def _labels_of_new_file(
    names: list[str], among: list[int], request: Request, like: Layout
) -> list[int]:
    trained, keys = _label_names(like), {naming.key(names[i]): i for i in reversed(among)}
    for wanted in ([request.label_column or ""], trained):
        if wanted and all(name and naming.key(name) in keys for name in wanted):
            return [keys[naming.key(name)] for name in wanted]
    if len(trained) < 2 and (name := naming.obvious(keys, naming.LABEL_NAMES)):
        return [keys[name]]
    if like.get("header") is False and len(among) == len(like["names"]):
        return [like["names"].index(name) for name in trained]
    return []


def _is_unfilled(head: Head, label: int, like: Layout) -> bool:
    """Whether a label column is only a placeholder, as in a file that awaits predictions."""
    return all(is_missing(c) and c not in like.get("class_names", ()) for c in head.cells(label))


def _is_id(name: str, given: str, head: Head, column: int) -> bool:
    if naming.key(name) in naming.ID_NAMES or (head.header and column == 0 and not given):
        return True
    if not head.header or not (naming.key(name).endswith("_id") or name.endswith(("Id", "ID"))):
        return False
    return len(set(head.cells(column))) == len(head.body)


def _named_label(head: Head, names: list[str], among: list[int]) -> list[int]:
    """Inputs are called `y` or `category` too, so such a name counts only if nothing rivals it."""
    keys = {i: naming.key(names[i]) for i in among}
    words = {i for i in among if i in head.words}
    has_text = any(keys[i] in tier for i in words for tier in TEXT_NAMES)

    def is_rivalled(i: int) -> bool:
        is_coordinate = keys[i] == "y" and keys.get(i - 1) == "x"
        return i != among[-1] and (is_coordinate or (len(words) > (i in words) and not has_text))

    doubtful = [i for i in among if keys[i] in naming.LABEL_NAMES[1]]
    rivalled = {i for i in doubtful if len(among) > 2 and is_rivalled(i)}
    name = naming.obvious([names[i] for i in among if i not in rivalled], naming.LABEL_NAMES)
    return [] if name is None else [names.index(name)]


def _remaining_label(head: Head, names: list[str], among: list[int], has_inputs: bool) -> int:
    """The one column beside a text, or beside --input_columns."""
    words = [i for i in among if i in head.words]
    few = [i for i in among if is_categorical(head.cells(i))]
    text = naming.obvious([names[i] for i in words], TEXT_NAMES)
    if len(among) == 2 and text:
        return next(i for i in among if names[i] != text)
    if len(among) == 1 and few and head.width > 1:
        return few[0]
    if len(among) == 2 and len(few) == 1 and set(among) - set(few) <= set(words):
        return few[0]  # A text and its class.
    if head.types and not has_inputs:
        formats.refuse_conversations(head.name, (head.types[i] for i in among))
    raise UsageError(
        f"{head.name} has the columns {_shown(head, names)}. Name the labels with --label_column, "
        "or pass --label_column=none."
    )


def _raw_inputs(
    head: Head, names: list[str], among: list[int], request: Request, like: Layout | None
) -> list[int]:
    """The columns that a model can take as they are; none if they have to become features."""
    words = [i for i in among if i in head.words]
    if len(among) == 1 or not words or request.dataset_args.get("inputs"):
        return among
    if text := naming.obvious([names[i] for i in words], TEXT_NAMES):
        cells = head.cells(names.index(text))
        if 2 * sum(map(is_missing, cells)) < len(cells) and not (
            len(cells) > 20 and is_categorical(cells) and len(words) < len(among)
        ):  # Else it holds remarks on the other columns.
            return [names.index(text)]
    if request.table_inputs == "raw" or like is not None:
        raise UsageError(
            f"{head.name} has the columns {_shown(head, names)}, of which {names[words[0]]} is "
            f"not numbers ({head.unit} {head.body[0][0]} has {head.cells(words[0])[0][:40]!r}). "
            "Choose the inputs with --input_columns, or train with --table_inputs=features."
        )
    return []


def _texts(
    head: Head,
    names: list[str],
    inputs: list[int],
    request: Request,
    like: Layout | None,
    categories: set[int] | None,
) -> list[int]:
    """`categories` are the columns that were declared so, or None if the inputs stay raw."""
    if asked := request.choice("inputs", ("text", "numbers")):
        return inputs if asked == "text" else []
    spec, trained = (like or {}).get("inputs"), (like or {}).get("columns", ())
    if like and "texts" in like and len(trained) == len(inputs):
        texts = set(like["texts"])
        return [i for i, name in zip(inputs, trained, strict=True) if name in texts]
    if spec and "named" not in spec:
        return inputs if spec["dtype"] == "text" else []
    if spec and len(trained) == len(inputs):
        kinds = [spec["named"][name]["dtype"] for name in trained]
        return [i for i, kind in zip(inputs, kinds, strict=True) if kind == "text"]
    if categories is not None:
        categories |= {i for i, kind in enumerate(head.types) if kind.startswith("dictionary")}
        return [
            i for i in inputs if i in categories or not table_numbers.are_numbers(head.cells(i))
        ]
    named = [i for i in inputs if naming.key(names[i]) in TEXT_NAMES[0] and len(inputs) == 1]
    return named or [i for i in inputs if i in head.words]


def _shown(head: Head, names: list[str]) -> str:
    if head.header:
        return listed(names, 12)
    return listed([f"{n} ({cell[:20]!r})" for n, cell in zip(names, head.body[0][1], strict=True)])
