"""Writes columns into a cache folder, a few rows at a time, and opens them again."""

from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from .columns import Column, FileArray, FileTexts


class ColumnWriter(ExitStack):
    """Appends to named columns. `written` is the JSON that `open_columns` needs."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self.written: dict[str, dict[str, Any]] = {}

    def add_rows(self, name: str, rows: np.ndarray) -> None:
        column = self._column(name, rows.shape[1:], rows.dtype.str)
        self._file(column["file"]).write(rows.tobytes())
        column["shape"][0] += len(rows)

    def add_texts(self, name: str, texts: Any) -> None:
        """`texts` is a sequence of `str`, or an Arrow array of strings."""
        import pyarrow as pa

        if not isinstance(texts, pa.Array):
            texts = pa.array([text.encode(errors="backslashreplace") for text in texts], "binary")
        column = self._column(name, (), "text")
        file, offsets = self._file(column["file"]), self._file(column["file"] + ".offsets")
        if not offsets.tell():
            offsets.write(bytes(8))
        _, edges, data = texts.buffers()
        edges = np.frombuffer(edges, np.int32)[texts.offset :][: len(texts) + 1].astype(np.int64)
        offsets.write((edges[1:] - edges[0] + file.tell()).tobytes())
        file.write(memoryview(data or b"")[edges[0] : edges[-1]])
        column["shape"][0] += len(texts)

    def _column(self, name: str, shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
        new = {"file": str(len(self.written)), "shape": [0, *shape], "dtype": dtype}
        return self.written.setdefault(name, new)

    def _file(self, name: str) -> IO[bytes]:
        if name not in self._files:
            self._files[name] = self.enter_context((self._folder / name).open("wb"))
        return self._files[name]


def open_columns(folder: Path, written: dict[str, dict[str, Any]]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name, column in written.items():
        path = folder / column["file"]
        if column["dtype"] == "text":
            columns[name] = FileTexts(path, path.with_suffix(".offsets"), column["shape"][0])
        else:
            columns[name] = FileArray(path, 0, column["shape"], column["dtype"])
    return columns
