"""Finds the reader for a name, a reference, a path or a pattern. Content counts before suffix."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from trainer.base import wildcards
from trainer.base.encoding import is_wide
from trainer.base.errors import UsageError, suggest
from trainer.data import Dataset

from . import (
    arrays,
    cifar,
    corpus,
    document_files,
    fashion_sample,
    formats,
    functions,
    image_folders,
    naming,
    packed,
    public,
    tables,
    text_folders,
    tfds,
    tfrecords,
)
from .labels import natural
from .parts import RawDataset
from .request import Layout, Request, listed, notify

_READERS = {
    "npz": arrays.read_npz,
    "array": arrays.read_files,
    "CIFAR": cifar.read,
    "TFRecord": tfrecords.read,
    "table": tables.read,
}


def read(request: Request, like: Layout | None, flag: str) -> RawDataset | Dataset:
    """Reads `request.dataset`, which messages call by `flag`."""
    try:
        return _read(request, like, flag)
    except OSError as error:
        if error.filename is None or is_reference(request.dataset):
            raise  # An error in the user's function keeps its traceback.
        raise UsageError(
            f"{flag}={request.dataset}: {error.filename} cannot be read: {error.strerror}."
        ) from None


def is_reference(name: str) -> bool:
    """Whether a name is FILE.py:NAME or MODULE:NAME."""
    return bool(re.fullmatch(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_]\w*", name))


def _read(request: Request, like: Layout | None, flag: str) -> RawDataset | Dataset:
    name = request.dataset
    if name == "fashion_sample":
        request.accept("fashion_sample, which is built in")
        return fashion_sample.read()
    if name in public.CLASS_NAMES:
        return public.read(request)
    if not name:
        raise UsageError(f"{flag} is empty. Give it a name or a path.")
    path = Path(request.data_dir or "").expanduser() / Path(name).expanduser()
    if flag != "--dataset" and not path.exists() and Path(name).exists():
        path = Path(name)  # --data_dir may be there for the training set alone.
    if is_reference(name) and not path.exists():
        return functions.read(request, like, flag)
    has_suffix = formats.by_suffix(path) or formats.suffix(path) == "txt"
    is_in_folder = "/" in name and path.parent.is_dir() and not request.data_dir
    if tfds.NAME.fullmatch(name) and not (has_suffix or is_in_folder or path.exists()):
        return tfds.read_named(request, like)
    if flag == "--dataset" and request.data_dir and Path(name).expanduser().is_absolute():
        raise UsageError(f"--data_dir does not apply to the absolute path {name}. Leave it out.")
    request = replace(request, data_dir=None)
    if path.is_dir():
        return _read_folder(path, request, like)
    if path.is_file():
        return _read_file(path, request, like)
    if path.exists():
        raise UsageError(f"{flag}={name} is a pipe or a device. Save its content to a file.")
    matches = [match for match in wildcards.matching(path) if not naming.is_litter(match.name)]
    if not matches:
        beside = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
        beside = [other for other in beside if not naming.is_litter(other)]
        hint = suggest(path.name, beside, 8) if beside else "Check the path."
        raise UsageError(f"{flag}={name}: no file matches {path}. {hint}")
    files = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    return _read_files(wildcards.fixed_folder(path), files, request, like)


def _read_file(path: Path, request: Request, like: Layout | None) -> RawDataset | Dataset:
    if path.suffix == ".py":
        raise UsageError(f"Name the function too: --dataset={path}:NAME.")
    if not path.stat().st_size:
        raise UsageError(f"{path} is empty. Copy or download it again.")
    if document_files.is_asked_for([path], request, like) and formats.by_suffix(path) != "archive":
        return document_files.read([path], request, like)
    start = packed.head(path, 4096)
    if not (kind := formats.by_content(path, start)):
        formats.refuse_known(path, start)
        kind = formats.by_suffix(path)
    if kind == "archive":
        return _read_folder(packed.extracted(path), request, like)
    if kind == "image":
        return image_folders.read(path.parent, [path], request, like)
    if kind is None and corpus.is_asked_for(request, like):
        return corpus.read([path], request, like)
    if kind is None and b"\0" in start and not is_wide(start):
        raise UsageError(
            f"{path} is in no format that is known here: a table, TFRecord, .npz, .npy, IDX, "
            "CIFAR, an image, or a zip or tar archive. Read it in a function of your own: "
            "--dataset=FILE.py:NAME."
        )
    return replace(_READERS[kind or "table"]([path], request, like), files=[path])


def _read_folder(top: Path, request: Request, like: Layout | None) -> RawDataset | Dataset:
    prepared = tfds.newest(top)
    configs = sorted({info.parent.parent.name for info in top.glob(f"*/*.*.*/{tfds.INFO}")})
    if not prepared and len(configs) > 1:
        raise UsageError(f"{top} holds several prepared data sets. Name one: {listed(configs)}.")
    if prepared := prepared or (tfds.newest(top / configs[0]) if configs else None):
        return tfds.read(prepared, request, like)
    inside = [path for path in top.iterdir() if not naming.is_litter(path.name)]
    if len(inside) == 1 and inside[0].is_dir() and tfds.newest(inside[0]):
        return _read_folder(inside[0], request, like)
    return _read_files(top, _walk(top), request, like)


def _read_files(
    top: Path, found: Iterable[Path], request: Request, like: Layout | None
) -> RawDataset | Dataset:
    if not (files := sorted(found, key=lambda path: natural(str(path)))):
        raise UsageError(f"{top} has no files. Check the path.")
    if files[1:] and document_files.is_asked_for(files, request, like):
        return document_files.read(files, request, like)
    kinds: dict[str | None, list[Path]] = {}
    for path in files:
        kind = formats.by_suffix(path) or formats.by_content(path, packed.head(path, 512))
        kinds.setdefault(kind, []).append(path)
    if len(files) == 1 and "image" not in kinds:
        return _read_file(files[0], request, like)
    known = [kind for kind in kinds if kind and kind != "archive"]
    if not known:  # Tables go by many suffixes, or none.
        documents = re.compile(r"readme|licen[cs]e|.*\.(md|names|html|pdf)$", re.IGNORECASE)
        plain = [path for path in kinds.get(None, ()) if not documents.match(path.name)]
        if len(plain) == 1:
            return _read_file(plain[0], request, like)
        texts = [path for path in files if formats.suffix(path) == "txt" and path.parent != top]
        if len({path.parent for path in texts}) > 1 and not corpus.is_asked_for(request, like):
            _tell_skipped(top, files, texts, ".txt files in a class's folder")
            labelled = text_folders.read(_above_classes(top, texts), texts, request, like)
            return replace(labelled, files=texts)
        if not plain or len({path.parent for path in plain}) > 1:
            raise UsageError(f"{top} has no data in a known format, only {_names(top, files)}.")
        formats.refuse_known(plain[0], packed.head(plain[0], 512))
        known, kinds = ["table"], {"table": plain}
    kind = max(known, key=lambda kind: (len(kinds[kind]), kind != "image"))
    chosen = kinds[kind]
    if len(set(known) - {"image"}) > 1 and kind != "image":
        raise UsageError(
            f"{top} has {' and '.join(known)} files. Name the ones to read, with a pattern such as "
            f"'{chosen[0].parent / ('*' + chosen[0].suffix)}'."
        )
    if kind != "CIFAR":
        _tell_skipped(top, files, chosen, f"{kind} files")
    if kind == "table" and not formats.by_suffix(chosen[0]) and corpus.is_asked_for(request, like):
        return corpus.read(chosen, request, like)
    if kind != "image":
        return replace(_READERS[kind](chosen, request, like), files=chosen)
    images = image_folders.read(_above_classes(top, chosen), chosen, request, like)
    return replace(images, files=chosen)


def _tell_skipped(top: Path, files: list[Path], chosen: list[Path], kind: str) -> None:
    if skipped := sorted(set(files) - set(chosen)):
        notify(f"{top}: skipped, as not {kind}: {_names(top, skipped)}.")


def _above_classes(top: Path, files: list[Path]) -> Path:
    """`top`, or the folder within it where an archive has wrapped everything in one."""
    depth = len(top.parts)
    while len({path.parts[depth] for path in files}) == 1:
        if all(len(path.parts) <= depth + 2 for path in files):
            break
        depth += 1
    return Path(*files[0].parts[:depth])


def _walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every file under a folder. Links are followed, except in a circle."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not naming.is_litter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        elif entry.is_file() or entry.is_symlink():  # A broken link is reported when it is read.
            yield folder / entry.name


def _names(top: Path, files: list[Path]) -> str:
    return listed([os.path.relpath(path, top) for path in files], 4)
