"""What the names of files, arrays and columns say about them."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from trainer.base.errors import UsageError, suggest

from .request import listed

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
# More words, which count in the names of files and folders. `held out` is either other split.
_LOOSE_SPLITS = SPLITS | {
    **dict.fromkeys(("trn", "tra", "trainval"), "train"),
    **dict.fromkeys(("validate", "validating"), "validation"),
    **dict.fromkeys(("tst", "tes"), "test"),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), "held out"),
}
_SPLIT_WORD = "|".join(sorted(_LOOSE_SPLITS, key=len, reverse=True))
_GLUED = re.compile(rf"[xy]?({_SPLIT_WORD})(data|set|split|part|file|image|img|pic|sample|[xy])*s?")
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "icon\r")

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
    return next((SPLITS[word] for word in reversed(words(name)) if word in SPLITS), None)


def without_split(name: str) -> str:
    return "_".join(word for word in words(name) if word not in SPLITS)


def is_litter(name: str) -> bool:
    """Whether a file is hidden, or was left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def splits_of(names: Collection[str]) -> dict[str, str | None]:
    """The split of each of some files or folders, also for `trainData`, `testset` or `eval2`."""
    found = {name: split_of(name) or _loose_split(name) for name in names}
    # Within a word, as in `mnisttest` but also in `latest`, it takes a twin to tell.
    by_lower = {name.lower(): name for name in names}
    for lower in [lower for lower in by_lower if "train" in lower]:
        for word, split in SPLITS.items():
            twin = by_lower.get(re.sub("train(ing)?", word, lower))
            if twin and split != "train" and not found[twin]:
                found |= {by_lower[lower]: "train", twin: split}
    free = next((split for split in ("test", "validation") if split not in found.values()), None)
    return {name: free if split == "held out" else split for name, split in found.items()}


def _loose_split(name: str) -> str | None:
    name = re.sub(r"(?i)(hold|held)[-_ ]?out", r"\1out", name)
    apart = words(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\d+", " ", name))
    hits = (_GLUED.fullmatch(word) for word in reversed(apart))
    return next((_LOOSE_SPLITS[hit[1]] for hit in hits if hit), None)


def by_split(files: Sequence[Path], by_name: bool = True) -> dict[str, list[Path]]:
    """Files under the splits that they or their folders name. If those agree, all are `train`."""
    depth = len(Path(os.path.commonpath([path.parent for path in files])).parts)
    loose = splits_of({name for path in files for name in path.parts[depth:]})
    groups: dict[str | None, list[Path]] = {}
    for path in files:
        hints = [split_of(path.name), SPLITS.get(path.parent.name.lower())]
        hints += [loose[name] for name in path.parts[depth:]]
        groups.setdefault(next(filter(None, hints), None), []).append(path)
    if len(groups) == 1 or not by_name:
        return {"train": list(files)}
    if None in groups or "train" not in groups:
        raise UsageError(
            f"It is not clear which of {listed([path.name for path in files])} to train on. Name "
            "the training files with --dataset and the test files with --test_dataset; both take "
            "patterns such as 'train-*'. To train on all, give --dataset_args=splits=none."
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
