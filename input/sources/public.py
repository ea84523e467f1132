"""CIFAR-10, MNIST and Fashion-MNIST by name: their official files, else tensorflow-datasets."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import arrays, cifar, fashion_sample, packed, tfds
from .parts import RawDataset
from .request import Request, Unavailable, listed

CLASS_NAMES = {
    "cifar10": cifar.CIFAR10,
    "mnist": tuple("0123456789"),
    "fashion_mnist": fashion_sample.CLASS_NAMES,
}
_CIFAR_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_IDX_FILES = [f"{split}-{kind}" for split in ("train", "t10k") for kind in ("images", "labels")]
# Where the archives, Keras, torchvision and Debian put the files.
_SUBFOLDERS = {
    "cifar10": ("cifar-10-batches-bin", "cifar10", "cifar10/cifar-10-batches-bin"),
    "mnist": ("mnist", "MNIST", "MNIST/raw"),
    "fashion_mnist": ("fashion_mnist", "fashion-mnist", "fashion", "FashionMNIST/raw"),
}
# The two have the same file names, so only their content tells them apart.
_FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2]}


def read(request: Request) -> RawDataset:
    name = request.dataset
    request.accept(name, ("data_dir",))
    for folder in _folders(request):
        if raw := _cifar(folder) if name == "cifar10" else _idx(folder, name):
            break
    else:
        if name == "cifar10":
            files = f"{_CIFAR_ARCHIVE} or cifar-10-batches-bin (not the pickled Python version)"
        else:
            files = "train-images-idx3-ubyte.gz and its three companions"
        remedy = f"Pass --data_dir with the folder that holds {files}."
        raw = tfds.read_named(request, None, remedy)
    return replace(raw, layout={}, class_names=CLASS_NAMES[name])


def _folders(request: Request) -> Iterator[Path]:
    if request.data_dir is None:
        return
    top = Path(request.data_dir).expanduser()
    if top.is_file() and request.dataset == "cifar10" and top.name == _CIFAR_ARCHIVE:
        yield packed.extracted(top) / "cifar-10-batches-bin"
    if not top.is_dir():
        raise tfds.no_such_folder(request)
    yield from (top / inner for inner in _SUBFOLDERS[request.dataset] if (top / inner).is_dir())
    yield top
    if request.dataset == "cifar10" and (top / _CIFAR_ARCHIVE).is_file():
        yield packed.extracted(top / _CIFAR_ARCHIVE) / "cifar-10-batches-bin"


def _cifar(folder: Path) -> RawDataset | None:
    present = {name: folder / name for name in _CIFAR_FILES if (folder / name).is_file()}
    if not _complete(folder, present, _CIFAR_FILES):
        return None
    return cifar.read(list(present.values()), Request("cifar10"), None)


def _idx(folder: Path, name: str) -> RawDataset | None:
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and "idx" in path.name]
    present = {arrays.stem(path.name): path for path in files}
    if not _complete(folder, present, _IDX_FILES):
        return None
    raw = arrays.read_files([present[stem] for stem in _IDX_FILES], Request(name), None)
    labels = raw.parts["train"].labels
    assert labels is not None
    first = labels[np.arange(min(8, labels.shape[0]))].tolist()
    for other, known in _FIRST_LABELS.items():
        if other != name and first == known:
            raise Unavailable(
                f"{folder} holds {other}, whose files are named as those of {name} are. Pass "
                f"--dataset={other}, or another --data_dir."
            )
    return raw


def _complete(folder: Path, present: dict[str, Path], needed: list[str]) -> bool:
    missing = [name for name in needed if name not in present]
    if 0 < len(missing) < len(needed):
        raise Unavailable(f"{folder} lacks {listed(missing)}. Copy or download the data again.")
    return not missing
