"""The text that a language model wrote at the end of its run, kept as sample.json."""

from pathlib import Path
from typing import NamedTuple

from trainer.base import files
from trainer.run_folder import folder

SAMPLE = "sample.json"


class Sample(NamedTuple):
    step: int
    temperature: float
    prompt: str
    continuation: str


def save(run: Path, sample: Sample | None) -> None:
    if sample:
        files.write_json(run / SAMPLE, sample._asdict())


def load(run: Path) -> Sample | None:
    return Sample(**folder.read_json(run / SAMPLE)) if (run / SAMPLE).exists() else None
