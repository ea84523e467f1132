"""The random resized crops of --augment=crop: a function of the seed, the epoch and the example."""

import functools
import math
import random

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples, Generated, Split

from .sources.parts import ColumnSplit, Subset
from .sources.picture_columns import Pictures

_MOST_STRETCH = 4 / 3
_TRIES = 10


class RandomCrops:
    """Reads a training split with each image cut anew, from its file, in each epoch."""

    def __init__(self, train: Split | Generated, seed: int, least_area: float) -> None:
        self._seed, self._least_area, self._subsets = seed, least_area, []
        while isinstance(train, Subset):
            self._subsets.append(train.rows)
            train = train.split
        if not isinstance(train, ColumnSplit) or not isinstance(train.columns.inputs, Pictures):
            raise UsageError(
                "--augment=crop cuts from image files, in folders, TFRecords or "
                "tensorflow-datasets, and these inputs are something else. For images in arrays, "
                "use --augment=shift or write `augment` in your task."
            )
        self._pictures, self._others = train.columns.inputs, train.columns._replace(inputs=None)

    def take(self, ids: np.ndarray, epochs: np.ndarray) -> Examples:
        height, width = self._pictures.shape[1:3]
        crops = [
            functools.partial(
                box, random.Random(f"{self._seed} {epoch} {row}"), self._least_area, width / height
            )
            for epoch, row in zip(epochs.tolist(), ids.tolist(), strict=True)
        ]
        for rows in self._subsets:
            ids = rows[ids]
        others = self._others.map(lambda column: column[ids])
        return others._replace(inputs=self._pictures.cropped(ids, crops))


def box(
    draws: random.Random, least_area: float, aspect: float, width: int, height: int
) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of a crop for a result whose width / height is `aspect`.

    Only `random()` is drawn from, as Python promises that it alone stays the same across versions.
    """
    for _ in range(_TRIES):
        area = width * height * (least_area + (1 - least_area) * draws.random())
        ratio = aspect * _MOST_STRETCH ** (2 * draws.random() - 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left = int((width - across + 1) * draws.random())
            top = int((height - down + 1) * draws.random())
            break
    else:  # As for a panorama: the most of its middle that needs no more stretch.
        across = min(width, math.ceil(height * aspect * _MOST_STRETCH))
        down = min(height, math.ceil(width / aspect * _MOST_STRETCH))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
