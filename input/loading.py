"""Opens a run's data and describes it. Most sources need no TensorFlow for that."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.base import console
from trainer.base.errors import UsageError
from trainer.cluster import discovery
from trainer.config import layers, rules
from trainer.config.schema import FLAGS, Config
from trainer.data import ArraySplit, Dataset, DataSpec, Examples, Generated, Split
from trainer.devices.startup import load_tensorflow

from . import (
    earlier_run,
    fallback,
    fingerprint,
    generators,
    hub,
    sequences,
    sources,
    table_features,
    table_runs,
    windows,
)
from .crops import RandomCrops
from .fingerprint import Fingerprinted, digest, spread
from .sources import holdout, tf_data
from .sources.assemble import LaidOut, layout_of
from .sources.parts import FloatTargets, is_integer, several_integers
from .sources.request import notify

if TYPE_CHECKING:
    from .stored import Storer

_MOST_HASHING_SECONDS = 10  # for a split that training does not read whole at its start
_HASHED_BYTES = 16 << 20  # at a time
_OF_READING = (
    "input_columns",
    "label_column",
    "pixels",
    "stratify",
    "rebatch",
    "deterministic_input",
)


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    spec: DataSpec
    sample: Examples  # some raw training examples
    seconds_per_example: float  # that they took to read
    layout: dict[str, Any]  # how to read new files as these were read
    stands_in_for: str | None  # the data set that could not be had
    hashed_as_targets: bool = False  # see `fingerprint.digest`
    crops: RandomCrops | None = None  # what training reads in place of `dataset.train`
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see `run_folder.folder`
    named_sets: Mapping[str, Split] = dataclasses.field(default_factory=dict)  # as `eval_NAME`

    @property
    def examples(self) -> int | None:
        """The size of the training split; None for a generator, or a pipeline with no known end."""
        train = self.dataset.train
        if isinstance(train, generators.Piped):
            return train.batches.survey.examples
        if isinstance(train, windows.Windows):  # an epoch has the text's tokens once
            return train.end_to_end
        return len(train) if isinstance(train, Split) else None

    @property
    def epoch_size(self) -> int | None:
        """`examples`, with a pipeline's short batches counted as full, as each takes a step."""
        train = self.dataset.train
        return train.batches.epoch_size if isinstance(train, generators.Piped) else self.examples

    def stored_start(self, storer: "Storer") -> Split:
        """What a task initializes itself from, where the training data is no split."""
        if isinstance(train := self.dataset.train, generators.Piped):
            return storer.split(train.batches.first_pass)
        return ArraySplit(storer(self.sample))

    @property
    def context(self) -> int | None:
        """The tokens of an example, if the data is a corpus."""
        train = self.dataset.train
        return train.context if isinstance(train, windows.Windows) else None

    @property
    def one_hot_sizes(self) -> list[int]:
        """Those of the groups of one-hot columns that a table's features end with."""
        features = table_features.features_in(self.layout)
        return [len(each) for each in features.categories.values() if each] if features else []

    def held_out(self) -> dict[str, Split]:
        splits = {"validation": self.dataset.validation, "test": self.dataset.test}
        return {name: split for name, split in splits.items() if split is not None and len(split)}

    def fingerprint(self, like: Collection[str] = (), thorough: bool = False) -> dict[str, Any]:
        """Hashes of a sample of each split, and those under the keys of the fingerprint `like`.

        If it is `thorough`, it covers each split whole (`all_SPLIT`). Where that would take long,
        it covers the labels (`labels_SPLIT`) and the bytes of any files (`files`) instead.
        """
        found, train, splits = dict(self._sample_hashes), self.dataset.train, self.held_out()
        if isinstance(train, generators.Piped):
            found |= train.batches.fingerprint()
        elif known := getattr(train, "digest", None):
            found["all_train"] = known
        elif isinstance(train, Split):
            splits["train"] = train
        arrays = self.sample.arrays()
        rows = max(_HASHED_BYTES * len(arrays[0]) // max(sum(a.nbytes for a in arrays), 1), 1)
        wants_files = "files" in like
        for name, split in () if self.context else splits.items():
            is_slow = len(split) * self.seconds_per_example > _MOST_HASHING_SECONDS
            if f"all_{name}" in like or (thorough and not is_slow):
                found[f"all_{name}"] = fingerprint.of_all(split, rows, self.hashed_as_targets)
            if f"labels_{name}" in like or (thorough and f"all_{name}" not in found):
                found[f"labels_{name}"] = fingerprint.of_labels(split)
                wants_files |= thorough
        if wants_files and isinstance(self.dataset, LaidOut) and self.dataset.files:
            found["files"] = fingerprint.of_files(self.dataset.files)
        return found

    @functools.cached_property
    def _sample_hashes(self) -> dict[str, Any]:
        hashed = functools.partial(digest, as_targets=self.hashed_as_targets)
        train = hashed(self.sample, self.examples) if self.examples else "generated"
        return {"train": train} | {
            name: hashed(spread(split), len(split)) for name, split in self.held_out().items()
        }


def request_of(config: Config, reading: Mapping[str, Any] | None = None) -> sources.Request:
    """`reading` is a run's own. It sets what the flags leave open."""
    names = [field.name for field in dataclasses.fields(sources.Request)]
    asked = {name: getattr(config, name) for name in names if name in FLAGS}
    for name in (reading or {}).keys() & {*_OF_READING}:
        value = (reading or {})[name]
        if name not in FLAGS or asked[name] == FLAGS[name].default:
            asked[name] = tuple(value) if isinstance(value, list) else value
    asked["recorded_args"] = (reading or {}).get("dataset_args", {})
    if asked["deterministic_input"] is None:
        asked["deterministic_input"] = config.reduce == "ordered" or discovery.is_wanted(config)
    if layers.is_pretrained(config.model):
        rules.refuse_if_given(config, "tokenizer", f"{config.model} has its own")
        asked["pretrained"] = config.model
    return sources.Request(**asked)


def open_data(
    config: Config, before_first_op: Callable[[], None] | None = None, repeats: bool = False
) -> tuple[Config, Data]:
    """The data, and the config that names it, which differs if the model's own is out of reach.

    A pipeline's batches may set its batch size too. `devices_first` takes `before_first_op`.
    With `repeats`, a pipeline is to give the same batches each time that it is read.
    """
    earlier = earlier_run.of(config)
    if layers.is_pretrained(config.model):
        config = config.replace(model=hub.pinned(config.model, earlier.layout.get("pretrained")))
    if repeats:
        earlier = earlier.with_reading(deterministic_input=True)
    with devices_first(config, config.dataset, before_first_op):
        config, data = _described(config, earlier)
        named = {f"eval_{n}": _named_set(config, p, data) for n, p in config.eval_sets.items()}
    data = dataclasses.replace(data, named_sets=named)
    if isinstance(train := data.dataset.train, generators.Piped):
        config = train.batches.fitted(
            config.replace(deterministic_input=True) if repeats else config
        )
    else:
        rules.refuse_if_given(config, "deterministic_input", "no pipeline runs during training")
    if not {"pipeline", "padded"} & data.layout.keys():
        rules.refuse_if_given(config, "rebatch", "the data has no batches to cut anew")
    return config, data


def _named_set(config: Config, name: str, data: Data) -> Split:
    """It is read as `eval` reads a --test_dataset."""
    if "labels" not in data.layout:
        raise UsageError("--eval_sets beside a generator needs a --test_dataset too. Add one.")
    split = sources.open_inputs(sources.Request(name), data.layout)
    if data.spec.label_shape is not None and split.take(np.arange(1)).labels is None:
        raise UsageError(f"--eval_sets: {name} has no labels like the training set's. Add them.")
    return table_features.as_in_training(split, data.layout)


def reopen_data(config: Config, layout: dict[str, Any]) -> Data:
    """A run's data, for its held-out splits."""
    if layout.get("pipeline") == tf_data.IN_ADVANCE:
        config = config.replace(input="resident")
    elif "pipeline" in layout:
        config = config.replace(**{"epochs" if layout["counted"] else "steps": 1})
    with devices_first(config, config.dataset):
        return _described(config, earlier_run.of(config))[1]


@contextlib.contextmanager
def devices_first(
    config: Config, dataset: str, prepare: Callable[[], None] | None = None
) -> Iterator[None]:
    """Sets the devices before a user's function starts TensorFlow's runtime, which fixes them."""
    is_code = any(
        sources.is_reference(name)
        for name in (dataset, config.test_dataset or "", *config.eval_sets.values())
    )
    if not is_code and not callable(rules.passed_object(config, "dataset")):
        yield
        return
    load_tensorflow(config.log_device_placement)  # quietly, before the user's file imports it
    from trainer.base import internals
    from trainer.devices import setup

    def configure() -> None:
        try:
            setup.configure(config)
        except UsageError:  # the command will say so, unless it has stand-ins for these devices
            setup.configure(Config())

    with internals.before_runtime_starts(prepare or configure):
        yield


def _described(config: Config, earlier: earlier_run.Earlier) -> tuple[Config, Data]:
    missing = None
    try:
        config, dataset = _open(config, earlier)
    except sources.Unavailable as error:
        if rules.chosen(config, "dataset"):
            raise
        missing, config = config.dataset, config.replace(dataset=fallback.DATASET, data_dir=None)
        console.warn(f"{error}\nGoing on, briefly, with {config.dataset} in place of {missing}.")
        config, dataset = _open(config, earlier)
    if (ordered := earlier_run.in_its_order(earlier, config, layout_of(dataset))) is not earlier:
        return _described(config, ordered)
    config, dataset = table_runs.prepared(config, dataset, request_of(config), earlier)

    is_corpus = isinstance(dataset.train, windows.Windows)
    if is_corpus and not rules.stated(config, "validation_split"):
        config = config.replace(validation_split=windows.VALIDATION_SHARE)
        dataset = windows.hold_out(dataset, 0, config.validation_split)
    if config.length_buckets and isinstance(dataset.train, Generated):
        raise UsageError(
            "--length_buckets sorts the examples of a data set, and a generator makes its own "
            "batches, all of one shape. Return the sequences from a function, or drop the flag."
        )
    if not isinstance(dataset.train, Generated):
        spread(dataset.train, 1)  # What only a first read pays, such as imports, is not timed.
    started = time.perf_counter()
    is_piped = isinstance(dataset.train, generators.Piped)
    if isinstance(dataset.train, generators.Piped):
        sample, given_as = spread(dataset.train.batches.head), tuple[str, ...]()
        seconds = dataset.train.batches.survey.seconds_per_example
    else:
        if isinstance(dataset.train, Generated):
            sample, given_as = generators.first_batch(dataset.train, config.batch_size, config.seed)
        else:
            sample, given_as = spread(dataset.train), ()
        seconds = (time.perf_counter() - started) / len(sample.arrays()[0])
    is_generated = isinstance(dataset.train, Generated) and not is_piped
    beside_generator = is_generated and bool(config.test_dataset)
    if beside_generator:
        dataset = _with_test_like(dataset, sample)
    layout = sources.layout(dataset)
    earlier_run.refuse_renumbered(earlier, layout, dataset.class_names)
    if layers.is_pretrained(config.model):
        layout["pretrained"] = config.model
    spec = dataclasses.replace(
        spec_of(sample, dataset.class_names),
        labels_given_as=tuple(layout.get("labels_given_as", given_as)),
        float_targets=isinstance(dataset, LaidOut) and layout["labels"] == "integers",
        label_classes=table_runs.label_classes(layout),
    )
    shapes = sequences.left_open(
        Examples(spec.input_shape, spec.label_shape), layout.get("open_axes", {})
    )
    spec = dataclasses.replace(spec, input_shape=shapes.inputs, label_shape=shapes.labels)
    if config.length_buckets:
        spec = _with_open_length(spec, sample, config.length_buckets[-1])
    is_cropped = "crop" in config.augment
    crops = RandomCrops(dataset.train, config.seed, config.crop_area) if is_cropped else None
    as_targets = spec.float_targets or beside_generator
    if isinstance(dataset.train, Split) and not is_corpus:  # which has a digest of its own
        dataset = dataclasses.replace(dataset, train=Fingerprinted(dataset.train, as_targets))
    data = Data(dataset, spec, sample, seconds, layout, missing, as_targets, crops, earlier.reading)
    _tell_of_weights(data)
    if missing:
        config = fallback.shortened(config, data.examples or 0)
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


def _open(config: Config, earlier: earlier_run.Earlier) -> tuple[Config, Dataset]:
    passed = rules.passed_object(config, "dataset")
    if passed is None and config.dataset.startswith("<"):
        raise UsageError(
            "This run's data was passed from Python, so no flag can find it. "
            "Name its files with --dataset."
        )
    if config.log_device_placement:
        load_tensorflow(verbose=True)
    splits = {f"{name}_split": name for name in ("test", "validation")}
    offered = [flag for flag in splits if getattr(config, flag) and not rules.chosen(config, flag)]
    request = table_runs.with_inputs_chosen(request_of(config, earlier.reading), config, earlier)
    if not offered:
        return config, _read(config, request, passed)
    # A recipe's hold-out gives way to a split that the data has, and to a generator.
    whole = dataclasses.replace(request, test_split=0, validation_split=0)
    if any(getattr(config, flag) for flag in splits if flag not in offered):
        whole = dataclasses.replace(whole, input="resident")  # a pipeline must give its rows
    dataset = _read(config, whole, passed)
    for flag in offered:
        if getattr(dataset, splits[flag]) is not None or isinstance(dataset.train, Generated):
            config = config.replace(**{flag: 0})
    request = request_of(config, earlier.reading)
    holdout.check(request)
    return config, holdout.hold_out(dataset, request)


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
