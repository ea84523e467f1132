"""Data sets that tensorflow-datasets has prepared, unpacked once into the cache.

They are decoded with NumPy: tf.data would start TensorFlow's runtime, which fixes its devices.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import labels, naming, packed, pictures, tfds_download
from .arrays import make_part
from .cache import cached, progress
from .column_files import ColumnWriter, open_columns
from .columns import whole
from .parts import RawDataset
from .record_files import records
from .request import Layout, Request, Unavailable, listed, notify

NAME = re.compile(r"(?P<name>\w+)(/(?P<config>[\w.-]+))?(:(?P<version>[\d*]+(\.[\d*]+){2}))?")
INFO = "dataset_info.json"
_SPLITS = ("train", "validation", "test")


def read_named(request: Request, like: Layout | None, otherwise: str = "") -> RawDataset:
    """Reads a data set by name, downloading it if need be. `otherwise` is another remedy."""
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    top = Path(request.data_dir or default).expanduser()
    if request.data_dir and not top.is_dir():
        raise no_such_folder(request)
    if (folder := prepared(top, request.dataset)) is None:
        _accept(request, request.dataset)
        tfds_download.download(
            request.dataset, top, otherwise, lambda: prepared(top, request.dataset)
        )
        if (folder := prepared(top, request.dataset)) is None:
            raise Unavailable(f"{request.dataset} is not in {top} after its download.")
    return read(folder, request, like)


def no_such_folder(request: Request) -> Unavailable:
    return Unavailable(
        f"--data_dir={request.data_dir}: there is no such folder. Name the one that holds "
        f"{request.dataset}, or create it to download into."
    )


def prepared(top: Path, dataset: str) -> Path | None:
    """The folder of the newest prepared version of `name[/config][:version]`."""
    parsed = NAME.fullmatch(dataset)
    assert parsed is not None
    return newest(top / parsed["name"] / (parsed["config"] or ""), parsed["version"] or "*.*.*")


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
    options = {
        "splits": splits,
        "columns": request.input_columns or before.get("columns"),
        "label": request.label_column or before.get("label"),
        "images": [request.image_size, request.dataset_args.get("channels")],
        "like": (like or {}).get("inputs"),
    }
    files = sorted(path for path in folder.iterdir() if path.is_file())
    cache, entry = cached("tfds", files, options, lambda to: _unpack(folder, options, request, to))
    columns, parts = open_columns(cache, entry["columns"]), {}
    inputs, label = entry["layout"]["columns"], entry["layout"]["label"]
    for split, name in splits.items():
        own_inputs = {key: columns[f"{split}/{key}"] for key in inputs}
        targets = columns[f"{split}/{label}"] if label else None
        if entry["class_names"] and targets is not None and (whole(targets) == -1).all():
            if like is None:
                notify(f"the split {name} has no labels, so it is not used.")
                continue
            targets = None
        only = own_inputs if len(inputs) > 1 else own_inputs[inputs[0]]
        parts[split] = make_part(only, targets, f"{folder}: {name}", f"{folder}: {name}", files)
    return RawDataset(parts, entry["layout"], tuple(entry["class_names"]))


def _accept(request: Request, source: str) -> None:
    fields = ("data_dir", "input_columns", "label_column", "image_size")
    request.accept(source, fields, (*labels.ARGS, *pictures.ARGS, *_SPLITS))


def _unpack(folder: Path, options: dict[str, Any], request: Request, to: Path) -> dict[str, Any]:
    tfds = tfds_download.library()
    try:
        builder = tfds.builder_from_directory(folder)
    except (OSError, ValueError) as error:
        raise UsageError(f"{folder} cannot be read: {error}. Prepare it again.") from None
    info = builder.info
    leaves = dict(_leaves(info.features, tfds))
    inputs, label = _choose(info.supervised_keys, list(leaves), options, folder)
    chosen = {name: leaves[name] for name in [*inputs, *([label] if label else [])]}
    images = [name for name, leaf in chosen.items() if _is_picture(leaf, tfds)]
    if not images:
        request.accept(
            f"{folder}, which has no images",
            ("data_dir", "input_columns", "label_column"),
            (*labels.ARGS, *_SPLITS),
        )
    parser = tfds.core.example_parser.ExampleParserNp(info.features.get_serialized_info())
    like, shapes = options["like"] or {}, {}
    with ColumnWriter(to) as writer:
        for split, name in options["splits"].items():
            count, number = info.splits[name].num_examples, 0
            for number, record in enumerate(
                progress(_records(builder, name), name, total=count), 1
            ):
                example, where = parser.parse_example(record), f"{folder}: {name}[{number - 1}]"
                for key, leaf in chosen.items():
                    value = _at(example, key)
                    if key not in images:
                        value = _decoded(leaf, value, f"{where}: {key}")
                    else:
                        if key not in shapes:
                            own = like.get("named", {}).get(key, like)
                            shapes[key] = _image_shape(leaf, value, where, request, own)
                        if not (request.image_size or like or None not in leaf.shape):
                            _check_size(value, shapes[key], where)
                        value = pictures.decode(value, where, shapes[key])
                    if number == 1 and not isinstance(value, str):
                        packed.check_room(folder, count * value.nbytes, to)
                    _add(writer, f"{split}/{key}", value, f"{where}: {key}")
            if number != count or not count:
                raise UsageError(
                    f"{folder}: {name} has {number:,} of its {count:,} examples. Prepare it again."
                )
    return {
        "columns": writer.written,
        "layout": {"format": "tfds", "columns": inputs, "label": label},
        "class_names": list(getattr(chosen.get(label or ""), "names", None) or ()),
    }


def _choose(
    supervised: Any, names: list[str], options: dict[str, Any], folder: Path
) -> tuple[list[str], str | None]:
    def under(keys: Any) -> list[str]:
        if isinstance(keys, str):
            return [name for name in names if name == keys or name.startswith(f"{keys}/")]
        keys = keys.values() if isinstance(keys, dict) else keys or ()
        return [name for key in keys for name in under(key)]

    inputs, targets = (under(keys) for keys in (supervised or ((), ()))[:2])
    if options["columns"]:
        inputs = [naming.find(key, names, "--input_columns", folder) for key in options["columns"]]
    unlabelled = (options["label"] or "").lower() == "none"
    if options["label"] and not unlabelled:
        targets = [naming.find(options["label"], names, "--label_column", folder)]
    if not inputs or not (unlabelled or len(targets) == 1):
        raise UsageError(
            f"{folder} does not say which of {listed(names)} are the inputs and the label. Name "
            "them with --input_columns and --label_column."
        )
    return inputs, None if unlabelled else targets[0]


def _leaves(feature: Any, tfds: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, inner in feature.items():
        if isinstance(inner, tfds.features.FeaturesDict):
            yield from _leaves(inner, tfds, f"{prefix}{name}/")
        else:
            yield prefix + name, inner


def _at(example: dict[str, Any], key: str) -> Any:
    if key in example:
        return example[key]
    outer = next(name for name in example if key.startswith(f"{name}/"))
    return _at(example[outer], key[len(outer) + 1 :])


def _records(builder: Any, split: str) -> Iterator[bytes]:
    if builder.info.file_format is None or builder.info.file_format.value == "tfrecord":
        for shard in map(Path, builder.info.splits[split].filepaths):
            yield from (record for _, record in records(shard, shard))
    else:
        raw = tfds_download.library().decode.DeserializeMethod.RAW_BYTES
        yield from builder.as_data_source(split, deserialize_method=raw)


def _is_picture(leaf: Any, tfds: Any) -> bool:
    is_image = isinstance(leaf, tfds.features.Image)
    return is_image and leaf.np_dtype == np.uint8


def _image_shape(leaf: Any, data: bytes, where: str, request: Request, like: Layout) -> Any:
    seen: dict[str, Any] = {}
    height, width, _ = pictures.inspect(data, where)
    pictures.survey(seen, (height, width, leaf.shape[-1] != 1), where)
    return pictures.shape_for(seen, request, like)


def _check_size(data: bytes, shape: tuple[int, ...], where: str) -> None:
    height, width, _ = pictures.inspect(data, where)
    if (height, width) != shape[:2]:
        raise UsageError(
            f"The images differ in size: the first is {shape[1]}x{shape[0]} and {where} is "
            f"{width}x{height}. Choose one with --image_size=N."
        )


def _decoded(leaf: Any, value: Any, where: str) -> Any:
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


def _add(writer: ColumnWriter, name: str, value: Any, where: str) -> None:
    if isinstance(value, str):
        writer.add_texts(name, [value])
        return
    if name in writer.written and (first := writer.written[name]["shape"][1:]) != [*value.shape]:
        raise UsageError(
            f"{where} has shape {value.shape}, and the first example's is {tuple(first)}. Pad "
            "them in a function of your own: --dataset=FILE.py:NAME."
        )
    writer.add_rows(name, value[None])


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Prepare the data set again.") from None
