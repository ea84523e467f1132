"""Folders of .txt files: one a class, perhaps under train/, validation/ and test/."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainer.base.errors import UsageError

from . import image_folders, tables, text_files
from .parts import RawDataset
from .request import Layout, Request


def read(top: Path, files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    """Reads `files`, which lie under `top`, as a table of a text and a label."""
    import pyarrow as pa

    request.accept("folders of texts", args=("encoding", "splits", "labels"))
    request.choice("labels", ("classes",))

    def text_of(path: Path) -> str:
        encoding = text_files.encoding_of(path, request.dataset_args.get("encoding"))
        return b"".join(block for _, block in text_files.blocks(path, encoding))[:-1].decode()

    inside, splits = [path.parts[len(top.parts) :] for path in files], {}
    for split, classes in image_folders.splits_and_classes(top, inside, request).items():
        if loose := [files[row] for row, name in classes.items() if not name]:
            raise UsageError(f"{loose[0]} is in no class's folder. Move or remove it.")
        texts = [text_of(files[row]) for row in classes]
        splits[split] = pa.table({"text": texts, "label": [*classes.values()]})
    as_table = replace(request, dataset_args={} if request.unlabelled else {"labels": "classes"})
    return tables.from_arrow(splits, str(top), as_table, like)
