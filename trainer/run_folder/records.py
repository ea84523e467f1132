"""metrics.jsonl: one JSON object a line, at most one for each step, in order."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from trainer.base import files
from trainer.run_folder.folder import METRICS


def read(folder: Path) -> list[dict[str, Any]]:
    """The whole records. A run that is still going, or was killed, may have a torn last line."""
    records = []
    with contextlib.suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                record = json.loads(line)
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    records.append(record)
    return records


class RecordLog:
    def __init__(self, folder: Path, through_step: int) -> None:
        """Drops the records after `through_step`, which the run is about to make again."""
        self._path = folder / METRICS
        kept = [record for record in read(folder) if record["step"] <= through_step]
        files.write_text(self._path, "".join(files.to_json(record) + "\n" for record in kept))
        self._file = self._path.open("ab", buffering=0)

    def append(self, record: dict[str, Any]) -> None:
        line = (files.to_json(record) + "\n").encode()
        with files.write_errors(self._path):
            while line:  # a full disk first takes a part, and only then fails
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Call it before a checkpoint, which vouches for the records up to its step."""
        with files.write_errors(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
