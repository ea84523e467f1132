"""Finds what --embeddings names, and tells its kind from its content."""

import contextlib
import hashlib
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath

from trainer import UsageError

from ...input import hub
from ...input.sources import locks, packed
from ...input.sources.request import listed

VECTORS, SAVED_MODEL, SENTENCE_ENCODER = "word vectors", "a SavedModel", "a Hugging Face encoder"
_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_KAGGLE = re.compile(r"(?:kaggle:|https://(?:www\.)?kaggle\.com/models/)([^?#]*).*")


def find(name: str) -> tuple[str, Path | str]:
    """The kind, and the file or folder. A Hugging Face model that is not here keeps its name."""
    if name.startswith("hf:"):
        folder = Path(name[3:]).expanduser()
        return SENTENCE_ENCODER, folder if name[3:] and folder.is_dir() else name[3:]
    if handle := _KAGGLE.fullmatch(name):
        return _kind_of(_from_kaggle(name, handle[1]))
    if re.match(r"https?://tfhub\.dev/", name):
        raise UsageError(
            f"--embeddings={name}: TF Hub's models have moved to Kaggle. Open this address in a "
            "browser and pass the one that it leads to, or download the archive and pass its path."
        )
    if "://" in name:
        raise UsageError(f"--embeddings={name}: download the file, and pass its path.")
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(
            f"--embeddings={name}: there is no such file or folder. Give the path of word vectors "
            "or of a SavedModel, hf:NAME, or kaggle:HANDLE."
        )
    try:
        return _kind_of(path)
    except OSError as error:
        raise UsageError(f"--embeddings={name}: {error.strerror}. Check the file.") from None


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def checksum(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def _kind_of(path: Path) -> tuple[str, Path]:
    if path.is_file():
        if path.name in _GRAPHS:
            return SAVED_MODEL, path.parent
        if not _must_unpack(path):
            return VECTORS, path
        path = packed.extracted(path)
    if (path / "modules.json").is_file():
        return SENTENCE_ENCODER, path
    graphs = [graph for name in _GRAPHS for graph in path.rglob(name)]
    models = sorted({graph.parent for graph in graphs if not is_hidden(graph.relative_to(path))})
    if len(models) > 1 and models[0] != path:
        raise UsageError(f"{path} holds several SavedModels: {listed(models)}. Name one of them.")
    return (SAVED_MODEL, models[0]) if models else (VECTORS, path)


def _must_unpack(path: Path) -> bool:
    """Word vectors are read straight from a zip archive, which saves gigabytes of disk."""
    if not is_zip(path):
        return packed.head(path, 262)[257:] == b"ustar"
    with packed.reporting_damage(path), zipfile.ZipFile(path) as archive:
        return any(PurePosixPath(name).name in _GRAPHS for name in archive.namelist())


def _from_kaggle(name: str, handle: str) -> Path:
    # An older form of the address spells out what each part is.
    handle = re.sub(r"/(frameworks|variations|versions)/", "/", handle).strip("/")
    if not re.fullmatch(r"([^/]+/){3}[^/]+(/[0-9]+)?", handle):
        raise UsageError(
            f"--embeddings={name}: a handle is OWNER/MODEL/FRAMEWORK/VARIATION[/VERSION], as in "
            "kaggle:google/nnlm/tensorFlow2/en-dim128/1."
        )
    by_path = "download the model's archive and pass its path"
    if hub.offline():
        raise UsageError(f"--embeddings={name}: TRAINER_OFFLINE is set. Unset it, or {by_path}.")
    try:
        import kagglehub
    except ImportError:
        raise UsageError(
            f"--embeddings={name} needs kagglehub. Run `pip install 'tf-towers[hub]'`, or "
            f"{by_path}."
        ) from None
    try:
        with _one_download_at_a_time(handle):
            return Path(kagglehub.model_download(handle))
    except Exception as error:  # kagglehub's errors have no common base
        raise UsageError(
            f"--embeddings={name} could not be downloaded ({error}). Check the handle and the "
            f"network, or {by_path}."
        ) from None


@contextlib.contextmanager
def _one_download_at_a_time(handle: str) -> Iterator[None]:
    """kagglehub unpacks straight into its cache, so the lock lies there."""
    cache = Path(os.environ.get("KAGGLEHUB_CACHE") or "~/.cache/kagglehub").expanduser()
    model = "-".join(handle.lower().split("/")[:2])  # whatever its version
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A read-only cache may hold the model already.
            stack.enter_context(locks.exclusive(cache / f".{model}.lock", f"downloading {handle}"))
        yield
