"""Data sets that tensorflow-datasets has prepared, unpacked once into the cache.

They are decoded with NumPy: tf.data would start TensorFlow's runtime, which fixes its devices.
"""

import functools
import json
import operator
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples
from trainer.devices.startup import load_tensorflow

from . import labels, naming, picture_columns, tfds_download
from .array_files import in_cache
from .array_parts import make_part
from .cache import cached
from .columns import whole
from .parts import RawDataset
from .picture_columns import Decoding, Pictures
from .record_files import Records
from .request import Layout, Request, Unavailable, listed, notify

NAME = re.compile(r"(?P<name>\w+)(/(?P<config>[\w.-]+))?(:(?P<version>[\d*]+(\.[\d*]+){2}))?")
INFO = "dataset_info.json"
_SPLITS = ("train", "validation", "test")


def read_named(request: Request, like: Layout | None, otherwise: str = "") -> RawDataset:
    """Reads a data set by name, downloading it if need be. `otherwise` is another remedy."""
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    top = Path(request.data_dir or default).expanduser()
    if request.data_dir and not top.is_dir():
        raise Unavailable(
            f"--data_dir={request.data_dir}: there is no such folder. Name the one that holds "
            f"{request.dataset}, or create it to download into."
        )
    parsed = NAME.fullmatch(request.dataset)
    assert parsed is not None

    def prepared() -> Path | None:
        return newest(top / parsed["name"] / (parsed["config"] or ""), parsed["version"] or "*.*.*")

    if not prepared():
        _accept(request, request.dataset)
        tfds_download.download(request.dataset, top, otherwise, prepared)
    if not (folder := prepared()):
        raise Unavailable(f"{request.dataset} is not in {top} after its download.")
    return read(folder, request, like)


def newest(folder: Path, version: str = "*.*.*") -> Path | None:
    if (folder / INFO).is_file():
        return folder
    default = folder / ".config" / "metadata.json"
    if default.is_file() and not any(folder.glob(f"{version}/{INFO}")):
        folder /= _json(default).get("default_config_name", "")
    versions = [info.parent for info in folder.glob(f"{version}/{INFO}")]
    finished = [path for path in versions if re.fullmatch(r"[\d.]+", path.name)]
    return max(finished, key=lambda path: labels.natural(path.name), default=None)


def read(folder: Path, request: Request, like: Layout | None) -> RawDataset:
    _accept(request, str(folder))
    before = like if like and like.get("format") == "tfds" else {}
    splits, library = _splits(folder, request, like), _Library(folder)
    asked = (
        request.input_columns or before.get("columns"),
        request.label_column or before.get("label"),
    )
    files = sorted(path for path in folder.iterdir() if path.is_file())
    cache, about = cached(
        "tfds_sets", files, [splits, asked], lambda to: library.about(splits, *asked, to)
    )
    inputs, label, class_names = about["columns"], about["label"], tuple(about["class_names"])
    if not about["has_colour"]:
        _accept(request, f"{folder}, which has no images", has_images=False)
    keys, decoding, parts = [*inputs, *filter(None, [label])], Decoding(request, like), {}
    for split, name in splits.items():
        count, shards = about["splits"][split]
        shards = [folder / shard for shard in shards] or [cache / split]
        records = Records(shards, ["tfds", keys], functools.partial(library.parse, keys))
        if len(records) != count:
            raise UsageError(f"{folder}: {name} lacks some of its examples. Prepare it again.")
        for key, has_colour in about["has_colour"].items():
            records.seen[key]["colour"] = has_colour
        columns = {k: records.column(k, decoding, [k] == inputs, k in about["masks"]) for k in keys}
        for key, column in columns.items():
            # Decoding many small images at each start would take longer than a short run.
            if isinstance(column, Pictures) and "crop" not in request.augment:
                columns[key] = in_cache(column, shards, [key, column.how])
        targets = columns[label] if label else None
        if class_names and targets is not None and (whole(targets) == -1).all():
            if like is None:
                notify(f"the split {name} has no labels, so it is not used.")
                continue
            targets = None
        only = {key: columns[key] for key in inputs} if len(inputs) > 1 else columns[inputs[0]]
        parts[split] = make_part(Examples(only, targets), [f"{folder}: {name}"] * 3, files)
    layout = {"format": "tfds", "columns": inputs, "label": label, **decoding.layout}
    return RawDataset(parts, layout, class_names, files)


def _accept(request: Request, source: str, has_images: bool = True) -> None:
    fields = ("data_dir", "input_columns", "label_column", *["image_size"] * has_images)
    request.accept(source, fields, (*labels.ARGS, *picture_columns.ARGS * has_images, *_SPLITS))


def _splits(folder: Path, request: Request, like: Layout | None) -> dict[str, str]:
    """The set's own name for each of our splits."""
    present = [split["name"] for split in _json(folder / INFO).get("splits", [])]
    splits = {}
    for split in _SPLITS:
        own = [name for name in present if naming.split_of(name) == split]
        if split in request.dataset_args:
            wanted = str(request.dataset_args[split])
            splits[split] = naming.find(wanted, present, f"--dataset_args={split}", folder)
        elif split in own or len(own) == 1:
            splits[split] = split if split in own else own[0]
    if "train" not in splits and (like is None or not splits):
        raise UsageError(
            f"{folder} has the splits {listed(present)}. Name the one to train on with "
            "--dataset_args=train=NAME."
        )
    return splits


class _Library:
    """What tensorflow-datasets makes of a folder. It is imported only if the cache lacks that."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def about(
        self, splits: dict[str, str], columns: Any, label: str | None, to: Path
    ) -> dict[str, Any]:
        """Splits in another format than TFRecord are copied into `to`, and have no shards."""
        tfds, info = tfds_download.library(), self._builder.info
        load_tensorflow()
        import tensorflow as tf

        inputs, label = _choose(info.supervised_keys, [*self._leaves], columns, label, self._folder)
        sizes = {}
        for split, name in splits.items():
            shards = info.splits[name].filenames
            if info.file_format and info.file_format.value != "tfrecord":
                raw, shards = tfds.decode.DeserializeMethod.RAW_BYTES, []
                source = self._builder.as_data_source(name, deserialize_method=raw)
                with tf.io.TFRecordWriter(str(to / split)) as file:
                    for record in source:
                        file.write(record)
            sizes[split] = info.splits[name].num_examples, shards
        chosen = {key: self._leaves[key][1] for key in filter(None, [*inputs, label])}
        return {
            "columns": inputs,
            "label": label,
            "class_names": list(getattr(chosen.get(label or ""), "names", None) or ()),
            "has_colour": {k: one.shape[-1] != 1 for k, one in chosen.items() if _is_picture(one)},
            "masks": [k for k, one in chosen.items() if k == label or _is_marked_as_mask(one)],
            "splits": sizes,
        }

    def parse(self, keys: list[str], record: bytes, where: str) -> dict[str, Any]:
        example = self._parser.parse_example(record)
        return {key: _decoded(*self._leaves[key], example, f"{where}: {key}") for key in keys}

    @functools.cached_property
    def _builder(self) -> Any:
        try:
            return tfds_download.library().builder_from_directory(self._folder)
        except (OSError, ValueError) as error:
            raise UsageError(f"{self._folder} cannot be read: {error}. Prepare it again.") from None

    @functools.cached_property
    def _leaves(self) -> dict[str, tuple[tuple[str, ...], Any]]:
        return {"/".join(path): (path, leaf) for path, leaf in _leaves(self._builder.info.features)}

    @functools.cached_property
    def _parser(self) -> Any:
        serialized = self._builder.info.features.get_serialized_info()
        return tfds_download.library().core.example_parser.ExampleParserNp(serialized)


def _choose(
    supervised: Any, names: list[str], columns: Any, label: str | None, folder: Path
) -> tuple[list[str], str | None]:
    def under(keys: Any) -> list[str]:
        if isinstance(keys, str):
            return [name for name in names if name == keys or name.startswith(f"{keys}/")]
        keys = keys.values() if isinstance(keys, dict) else keys or ()
        return [name for key in keys for name in under(key)]

    inputs, targets = (under(keys) for keys in (supervised or ((), ()))[:2])
    if columns:
        inputs = [naming.find(key, names, "--input_columns", folder) for key in columns]
    unlabelled = (label or "").lower() == "none"
    if label and not unlabelled:
        targets = [naming.find(label, names, "--label_column", folder)]
    if not inputs or not (unlabelled or len(targets) == 1):
        raise UsageError(
            f"{folder} does not say which of {listed(names)} are the inputs and the label. Name "
            "them with --input_columns and --label_column."
        )
    return inputs, None if unlabelled else targets[0]


def _leaves(feature: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, inner in feature.items():
        is_dict = isinstance(inner, tfds_download.library().features.FeaturesDict)
        yield from _leaves(inner, (*path, name)) if is_dict else [((*path, name), inner)]


def _is_picture(leaf: Any) -> bool:
    return isinstance(leaf, tfds_download.library().features.Image) and leaf.np_dtype == np.uint8


def _is_marked_as_mask(leaf: Any) -> bool:
    if isinstance(leaf, tfds_download.library().features.LabeledImage):
        return True
    return _is_picture(leaf) and leaf.to_json_content().use_colormap


def _decoded(path: tuple[str, ...], leaf: Any, example: Any, where: str) -> Any:
    value = functools.reduce(operator.getitem, path, example)
    if _is_picture(leaf):
        return bytes(value)
    try:
        value = leaf.decode_example_np(value)
        if isinstance(value, bytes | str):
            return value if isinstance(value, str) else value.decode()
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.astype(leaf.np_dtype)
    except (NotImplementedError, ValueError):
        pass
    raise UsageError(
        f"{where} is not an image, a text or an array of numbers. Choose other --input_columns, "
        "or convert it in a function of your own: --dataset=FILE.py:NAME."
    )


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Prepare the data set again.") from None
