"""CIFAR's binary layout: each record is its label and then 32x32 red, green and blue planes."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.base.encoding import encoding_of
from trainer.base.errors import UsageError

from . import packed
from .byte_arrays import channels_last
from .columns import FileArray, Joined, Mapped, blocks
from .naming import by_split, split_of
from .parts import RawDataset, RawSplit
from .request import Layout, Request

CIFAR10 = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_PIXELS = 3 * 32 * 32


def read(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    """CIFAR-10's records have one label byte; CIFAR-100's have two, coarse and then fine."""
    folder, size = files[0].parent, packed.plain(files[0]).stat().st_size
    hundred = (folder / "fine_label_names.txt").is_file() or (
        size % (_PIXELS + 2) == 0 and size % (_PIXELS + 1) != 0
    )
    request.accept("CIFAR's binary files", ("label_column",) if hundred else ())
    kind = "fine" if request.unlabelled else request.label_column or "fine"
    if kind not in ("fine", "coarse"):
        raise UsageError(f"--label_column={kind}: CIFAR-100's labels are fine and coarse.")
    if hundred:
        class_names = _names(folder / f"{kind}_label_names.txt", 100 if kind == "fine" else 20)
    else:
        class_names = _names(folder / "batches.meta.txt", 10)
    batches = [path for path in files if re.match(r"data_batch", path.name, re.IGNORECASE)]
    tests = [path for path in files if split_of(path.name) == "test"]
    if batches and tests and len(batches) + len(tests) == len(files):
        groups = {"train": batches, "test": tests}
    else:
        groups = by_split(files)
    label_bytes, label_at = (2, int(kind == "fine")) if hundred else (1, 0)
    parts = {split: _part(paths, label_bytes, label_at) for split, paths in groups.items()}
    return RawDataset(parts, class_names=class_names)


def _part(files: Sequence[Path], label_bytes: int, label_at: int) -> RawSplit:
    width, columns = label_bytes + _PIXELS, []
    for path in files:
        content = packed.plain(path)
        count, extra = divmod(content.stat().st_size, width)
        if extra or not count:
            raise UsageError(
                f"{path} is cut short in record {count + 1:,}: it has {extra:,} of the {width:,} "
                "bytes of a CIFAR record. Copy or download it again."
            )
        columns.append(FileArray(content, 0, (count, width), np.uint8))
    records = Joined(columns)
    labels = [rows[:, label_at].copy() for one in columns for _, rows in blocks(one, 1 << 20)]

    def where(row: int) -> str:
        file, record = records.locate(row)
        return f"{files[file]}, record {record + 1:,}"

    return RawSplit(Mapped(records, _images), np.concatenate(labels), where)


def _images(records: np.ndarray) -> np.ndarray:
    return channels_last(records[:, -_PIXELS:].reshape(-1, 3, 32, 32))


def _names(path: Path, count: int) -> tuple[str, ...]:
    content = path.read_bytes() if path.is_file() else b""
    text = content.decode(encoding_of(io.BytesIO(content)), "replace")
    names = tuple(line.strip() for line in text.lstrip("\ufeff").splitlines() if line.strip())
    return names or tuple(str(number) for number in range(count))
