"""What the flags ask of a data source, and how a source refuses what it would ignore."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.base.errors import UsageError, suggest

# How a training set was read. It is JSON, and lets later files be read in the same way.
Layout = dict[str, Any]

_FIELDS_OF_SOME_SOURCES = (
    *("data_dir", "input_columns", "label_column", "image_size"),
    *("context", "tokenizer"),
)


class Unavailable(UsageError):
    """A public data set that is neither on this machine nor within reach."""


class DoesNotApply(UsageError):
    """A flag that this kind of source has no use for."""

    def __init__(
        self, flag: str, reason: str, remedy: str = "Leave it out.", key: str = ""
    ) -> None:
        """`key` is set if only that key of a key=value flag is meant."""
        super().__init__(f"{reason}. {remedy}")
        self.flag, self.reason, self.key = flag, reason, key


@dataclass(frozen=True)
class Request:
    """The flags that choose the data, under their own names."""

    dataset: str
    data_dir: str | None = None
    test_dataset: str | None = None
    input_columns: tuple[str, ...] = ()
    label_column: str | None = None
    image_size: int | None = None
    dataset_args: Mapping[str, Any] = field(default_factory=dict)
    validation_split: float = 0
    test_split: float = 0
    split_seed: int = 0
    stratify: bool = False
    length_buckets: tuple[int, ...] = ()
    augment: tuple[str, ...] = ()
    table_inputs: str = "raw"
    pixels: str = "auto"
    labels_apart: bool = False  # No flag: none of a table's columns is a label.
    # No flag: `dataset_args` that a run records for its readers. No data function gets them.
    recorded_args: Mapping[str, Any] = field(default_factory=dict)
    context: int | None = None
    tokenizer: str | None = None
    pretrained: str | None = None  # No flag: the language model whose tokenizer cuts the text.
    # For a tf.data pipeline, which these have read in advance, counted, seeded or cut anew.
    input: str = "auto"
    resident_split: bool = False
    steps: int | None = None
    lr_decay_epochs: float | None = None
    seed: int = 0
    rebatch: bool = False
    deterministic_input: bool | None = None

    @property
    def unlabelled(self) -> bool:
        return self.label_column is not None and self.label_column.lower() == "none"

    @property
    def splits_by_name(self) -> bool:
        """Whether the names of files and folders may say what is held out."""
        return self.choice("splits", ("names", "none")) != "none"

    def without(self, key: str) -> "Request":
        """The same request, less one of the `dataset_args`."""
        return replace(self, dataset_args={k: v for k, v in self.dataset_args.items() if k != key})

    def accept(
        self, source: str, fields: Collection[str] = (), args: Collection[str] | None = ()
    ) -> None:
        """Refuses all but these fields and `dataset_args`. `args=None` lets any through."""
        for name in _FIELDS_OF_SOME_SOURCES:
            value = getattr(self, name)
            if (
                value in (None, ())
                or name in fields
                or (name == "label_column" and self.unlabelled)
            ):
                continue
            shown = ",".join(value) if isinstance(value, tuple) else value
            raise DoesNotApply(name, f"--{name}={shown} does not apply to {source}")
        for key in self.dataset_args:
            if args is not None and key not in args:
                hint = suggest(key, args) if args else "It takes none."
                reason = f"--dataset_args: {key!r} does not apply to {source}"
                raise DoesNotApply("dataset_args", reason, hint, key)

    def choice(self, key: str, valid: Collection[str]) -> str | None:
        """One of the `dataset_args` that is a word from a list."""
        if (given := self._given(key)) is None:
            return None
        word = str(given).lower()
        if word not in valid:
            raise UsageError(f"--dataset_args: {key}={word} is not known. {suggest(word, valid)}")
        return word

    def names(self, key: str) -> list[str]:
        """One of the `dataset_args` that is a list, or names joined by `+`."""
        if (given := self._given(key)) is None:
            return []
        return [*map(str, given)] if isinstance(given, list | tuple) else str(given).split("+")

    def integer(self, key: str, least: int, most: int) -> int | None:
        """One of the `dataset_args` that is a whole number."""
        if (given := self._given(key)) is None:
            return None
        text = str(given)
        if not text.isdecimal() or not least <= int(text) <= most:
            raise UsageError(
                f"--dataset_args: {key}={text} must be a whole number from {least} to {most:,}."
            )
        return int(text)

    def _given(self, key: str) -> Any:
        if key in self.dataset_args:
            return str(None) if self.dataset_args[key] is None else self.dataset_args[key]
        return self.recorded_args.get(key)


def notify(message: str) -> None:
    """Tells the user of something that a reader decided or left out."""
    print(f"data: {message}", file=sys.stderr)


def listed(items: Collection[Any], most: int = 8) -> str:
    """The first few items, for a message."""
    shown = ", ".join(str(item) for item in list(items)[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")
