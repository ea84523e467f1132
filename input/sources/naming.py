"""What the names of files, arrays and columns say about them."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from trainer.base.errors import UsageError, suggest

from .request import listed

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")

# Likelier names come first: a file with both `label` and `category` means the first.
LABEL_NAMES = (
    ("label", "labels", "target", "targets", "image_class_label"),
    ("class", "y", "category", "sentiment", "outcome"),
)
ID_NAMES = ("id", "qid", "idx", "index", "uid", "uuid", "row_id", "unnamed_0")


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def key(name: str) -> str:
    """A name without its case and punctuation: `Question Text` is `question_text`."""
    return "_".join(words(name))


def split_of(name: str) -> str | None:
    """The split that a name such as `x_train` or `t10k-images` belongs to."""
    return next((_SPLITS[word] for word in reversed(words(name)) if word in _SPLITS), None)


def without_split(name: str) -> str:
    return "_".join(word for word in words(name) if word not in _SPLITS)


def is_litter(name: str) -> bool:
    """Whether a file is hidden, or was left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Files under the splits that they name. Where those do not differ, all are `train`."""
    groups: dict[str | None, list[Path]] = {}
    for path in files:
        groups.setdefault(split_of(path.name) or _SPLITS.get(path.parent.name.lower()), []).append(
            path
        )
    if len(groups) == 1:
        return {"train": list(files)}
    if None in groups or "train" not in groups:
        raise UsageError(
            f"It is not clear which of {listed([path.name for path in files])} to train on. Name "
            "the training files with --dataset and the test files with --test_dataset; both take "
            "patterns such as 'train-*'."
        )
    return {str(split): paths for split, paths in groups.items()}


def find(wanted: str, names: Collection[str], flag: str, place: object) -> str:
    """The one of `names` that a flag means, whatever its case and punctuation."""
    if wanted in names:
        return wanted
    alike = [name for name in names if key(name) == key(wanted)]
    if len(alike) != 1:
        raise UsageError(f"{flag}: {place} has no {wanted!r}. {suggest(wanted, names)}")
    return alike[0]


def obvious(names: Collection[str], tiers: Sequence[Collection[str]]) -> str | None:
    """The only name that is in the first tier to hold any."""
    for tier in tiers:
        if hits := [name for name in names if key(name) in tier]:
            return hits[0] if len(hits) == 1 else None
    return None
