"""CIFAR-10, MNIST and Fashion-MNIST by name: their official files, else tensorflow-datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from . import arrays, cifar, fashion_sample, packed, tfds
from .columns import whole
from .parts import RawDataset
from .request import Layout, Request, Unavailable, listed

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
    if name == "cifar10":
        needed, reader = _CIFAR_FILES, cifar.read
        told = f"{_CIFAR_ARCHIVE} or cifar-10-batches-bin (not the pickled Python version)"
    else:
        needed, reader = _IDX_FILES, _read_idx
        told = "train-images-idx3-ubyte.gz and its three companions"
    if files := _official_files(request, needed):
        raw = reader(files, Request(name), None)
    else:
        raw = tfds.read_named(request, None, f"Pass --data_dir with the folder that holds {told}.")
    return replace(raw, layout={}, class_names=CLASS_NAMES[name])


def _official_files(request: Request, needed: list[str]) -> list[Path]:
    for folder in filter(Path.is_dir, _folders(request)):
        files = [path for path in folder.iterdir() if "idx" in path.name or path.suffix == ".bin"]
        present = {arrays.stem(path.name): path for path in sorted(files) if path.is_file()}
        if not (missing := [name for name in needed if name not in present]):
            return [present[name] for name in needed]
        if missing != needed:
            raise Unavailable(f"{folder} lacks {listed(missing)}. Copy or download the data again.")
    return []


def _folders(request: Request) -> Iterator[Path]:
    if request.data_dir is None:
        return
    top = Path(request.data_dir).expanduser()
    archive = top if top.name == _CIFAR_ARCHIVE and top.is_file() else top / _CIFAR_ARCHIVE
    yield from (top / inner for inner in (*_SUBFOLDERS[request.dataset], "."))
    if request.dataset == "cifar10" and archive.is_file():
        yield packed.extracted(archive) / "cifar-10-batches-bin"


def _read_idx(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    raw = arrays.read_files(files, request, like)
    first = whole(raw.parts["train"].labels)[:8].tolist()
    for other, known in _FIRST_LABELS.items():
        if other != request.dataset and first == known:
            raise Unavailable(
                f"{files[0].parent} holds {other}, whose files are named as those of "
                f"{request.dataset} are. Pass --dataset={other}, or another --data_dir."
            )
    return raw
