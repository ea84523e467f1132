"""A task's pictures, kept as PNG files that carry their own title and step."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from trainer.base import console, files

FIGURES = "figures"


class Figure(NamedTuple):
    title: str
    step: str
    png: bytes


def save(run: Path, pictures: Mapping[str, Any], step: int) -> None:
    """Takes the place of those of an earlier step."""
    stale = set(_paths(run))
    for number, (title, array) in enumerate(pictures.items(), 1):
        try:
            image = Image.fromarray(_pixels(np.asarray(array)))
        except ValueError as error:
            console.warn(f"The task's figure {title!r} is left out: {error}")
            continue
        about = PngImagePlugin.PngInfo()
        about.add_itxt("Title", str(title))
        about.add_text("Step", f"{step:,}")
        path = run / FIGURES / f"figure_{number:03d}.png"
        with files.write_errors(path.parent):
            path.parent.mkdir(exist_ok=True)
        with files.replacing(path) as file:
            image.save(file, "PNG", pnginfo=about)
        stale.discard(path)
    for path in stale:
        path.unlink()


def load(run: Path) -> Iterator[Figure]:
    for path in _paths(run):
        try:
            png = path.read_bytes()
            about = Image.open(io.BytesIO(png), formats=["PNG"]).info
        except OSError:
            console.warn(f"{path} is damaged, and is left out.")
            continue
        yield Figure(str(about.get("Title", path.stem)), str(about.get("Step", "?")), png)


def _paths(run: Path) -> list[Path]:
    found = (run / FIGURES).glob("*")
    return sorted(path for path in found if re.fullmatch(r"figure_\d+\.png", path.name))


def _pixels(array: np.ndarray) -> np.ndarray:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim < 2 or array.shape[2:] not in ((), (3,)) or not array.size:
        raise ValueError(f"its shape is {array.shape}. Give (height, width) or (height, width, 3).")
    if array.dtype == np.uint8:
        return array
    # The margin is for rounding. NaN fails it too.
    if array.dtype.kind not in "fb" or not np.all(np.abs(array - 0.5) <= 0.501):
        raise ValueError("its values are neither uint8 nor floats from 0 to 1. Scale them.")
    return np.rint(np.clip(array.astype(np.float32), 0, 1) * 255).astype(np.uint8)
