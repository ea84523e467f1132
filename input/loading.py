"""Opens a run's data and describes it. Most sources need no TensorFlow for that."""

import dataclasses
import functools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.base import console
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.config.schema import FLAGS, Config
from trainer.data import Dataset, DataSpec, Examples, Generated, Split
from trainer.devices.startup import load_tensorflow

from . import generators, sequences, sources
from .fingerprint import Fingerprinted, digest, spread
from .sources import holdout
from .sources.assemble import LaidOut
from .sources.parts import FloatTargets, is_integer, several_integers
from .sources.request import notify

FALLBACK = "fashion_sample"
_FALLBACK_MOST_STEPS = 600


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    spec: DataSpec
    sample: Examples  # some raw training examples
    seconds_per_example: float  # that they took to read
    layout: dict[str, Any]  # how to read new files as these were read
    stands_in_for: str | None  # the data set that could not be had
    hashed_as_targets: bool = False  # see `fingerprint.digest`

    @property
    def examples(self) -> int | None:
        """The size of the training split; None for a generator."""
        return len(self.dataset.train) if isinstance(self.dataset.train, Split) else None

    def held_out(self) -> dict[str, Split]:
        splits = {"validation": self.dataset.validation, "test": self.dataset.test}
        return {name: split for name, split in splits.items() if split is not None and len(split)}

    def fingerprint(self) -> dict[str, Any]:
        """Hashes of a sample of each split, and of all training data once it has all been read."""
        whole = getattr(self.dataset.train, "digest", None)
        return self._sample_hashes | ({"all_train": whole} if whole else {})

    @functools.cached_property
    def _sample_hashes(self) -> dict[str, Any]:
        hashed = functools.partial(digest, as_targets=self.hashed_as_targets)
        train = hashed(self.sample, self.examples) if self.examples else "generated"
        return {"train": train} | {
            name: hashed(spread(split), len(split)) for name, split in self.held_out().items()
        }


def request_of(config: Config) -> sources.Request:
    names = [field.name for field in dataclasses.fields(sources.Request)]
    return sources.Request(**{name: getattr(config, name) for name in names})


def open_data(config: Config) -> tuple[Config, Data]:
    """The data, and the config that names it, which differs if the model's own is out of reach."""
    missing = None
    try:
        config, dataset = _open(config)
    except sources.Unavailable as error:
        if rules.chosen(config, "dataset"):
            raise
        console.warn(f"{error}\nGoing on, briefly, with {FALLBACK} in place of {config.dataset}.")
        missing, config = config.dataset, config.replace(dataset=FALLBACK, data_dir=None)
        config, dataset = _open(config)

    if config.length_buckets and isinstance(dataset.train, Generated):
        raise UsageError(
            "--length_buckets sorts the examples of a data set, and a generator makes its own "
            "batches, all of one shape. Return the sequences from a function, or drop the flag."
        )
    started = time.perf_counter()
    if isinstance(dataset.train, Generated):
        sample, given_as = generators.first_batch(dataset.train, config.batch_size, config.seed)
    else:
        sample, given_as = spread(dataset.train), ()
    seconds = (time.perf_counter() - started) / len(sample.arrays()[0])
    beside_generator = isinstance(dataset.train, Generated) and bool(config.test_dataset)
    if beside_generator:
        dataset = _with_test_like(dataset, sample)
    layout = sources.layout(dataset)
    spec = dataclasses.replace(
        spec_of(sample, dataset.class_names),
        labels_given_as=tuple(layout.get("labels_given_as", given_as)),
        float_targets=isinstance(dataset, LaidOut) and layout["labels"] == "integers",
    )
    if config.length_buckets:
        spec = _with_open_length(spec, sample, config.length_buckets[-1])
    as_targets = spec.float_targets or beside_generator
    if isinstance(dataset.train, Split):
        dataset = dataclasses.replace(dataset, train=Fingerprinted(dataset.train, as_targets))
    data = Data(dataset, spec, sample, seconds, layout, missing, as_targets)
    _tell_of_weights(data)
    if missing and not rules.given(config, "steps") and not rules.given(config, "epochs"):
        steps = config.steps or (config.epochs or 0) * (data.examples or 0) / config.batch_size
        config = (
            config.replace(steps=_FALLBACK_MOST_STEPS) if steps > _FALLBACK_MOST_STEPS else config
        )
    return config, data


def spec_of(sample: Examples, class_names: tuple[str, ...]) -> DataSpec:
    shapes = sample.map(lambda array: tuple(array.shape[1:]))
    dtypes = sample.map(
        lambda array: "string" if array.dtype.kind in "OSU" else np.dtype(array.dtype).name
    )
    classes = len(class_names) or None
    return DataSpec(
        shapes.inputs, classes, dtypes.inputs, shapes.labels, class_names, dtypes.labels
    )


def _with_open_length(spec: DataSpec, sample: Examples, last_bucket: int) -> DataSpec:
    """With None for the length of each sequence."""
    width = sequences.width_of(sample, last_bucket)
    is_text = (
        array.dtype == object and array.ndim == 1 for array in Examples(sample.inputs).arrays()
    )
    if width != last_bucket and any(is_text):  # the task's `encode` will make the sequences
        return spec
    shapes = Examples(spec.input_shape, spec.label_shape)
    shapes = sequences.changed(shapes, sequences.of_width(sample, width), lambda s: (None, *s[1:]))
    return dataclasses.replace(spec, input_shape=shapes.inputs, label_shape=shapes.labels)


def _with_test_like(dataset: Dataset, sample: Examples) -> Dataset:
    """A generator's float targets make floats of its test set's integers."""
    assert dataset.test is not None
    is_float = isinstance(sample.labels, np.ndarray) and not is_integer(sample.labels)
    if is_float and several_integers(dataset.test.take(np.arange(1)).labels):
        return dataclasses.replace(dataset, test=FloatTargets(dataset.test))
    return dataset


def _tell_of_weights(data: Data) -> None:
    firsts = {name: split.take(np.arange(1)) for name, split in data.held_out().items()}
    sets = {"training": data.sample} | firsts
    if weighted := [name for name, examples in sets.items() if examples.weights is not None]:
        others = " and ".join(name for name in sets if name not in weighted)
        rest = f", and not for {others}" if others else ""
        notify(f"there are sample weights for {' and '.join(weighted)} data{rest}.")


def _open(config: Config) -> tuple[Config, Dataset]:
    passed = rules.passed_object(config, "dataset")
    if passed is None and config.dataset.startswith("<"):
        raise UsageError(
            "This run's data was passed from Python, so no flag can find it. "
            "Name its files with --dataset."
        )
    if passed is None and sources.is_reference(config.dataset):
        load_tensorflow(config.log_device_placement)  # quietly, before the user's file imports it
    splits = {f"{name}_split": name for name in ("test", "validation")}
    offered = [flag for flag in splits if getattr(config, flag) and not rules.chosen(config, flag)]
    if not offered:
        return config, _read(config, request_of(config), passed)
    # A recipe's hold-out gives way to a split that the data has, and to a generator.
    whole = dataclasses.replace(request_of(config), test_split=0, validation_split=0)
    dataset = _read(config, whole, passed)
    for flag in offered:
        if getattr(dataset, splits[flag]) is not None or isinstance(dataset.train, Generated):
            config = config.replace(**{flag: 0})
    holdout.check(request_of(config))
    return config, holdout.hold_out(dataset, request_of(config))


def _read(config: Config, request: sources.Request, passed: Any) -> Dataset:
    """A recipe's flag gives way to a source that has no use for it. The user's own is refused."""
    try:
        return sources.open_dataset(request, passed)
    except sources.DoesNotApply as error:
        if not rules.as_in_recipe(config, error.flag, error.key):
            raise
        notify(f"the recipe's {error.reason}, so it is not used.")
        rest = FLAGS[error.flag].default
        if error.key:
            rest = {key: v for key, v in getattr(request, error.flag).items() if key != error.key}
        request = dataclasses.replace(request, **{error.flag: rest})
    return _read(config, request, passed)
