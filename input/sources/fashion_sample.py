"""The 5,000 + 1,000 Fashion-MNIST images that ship with the package."""

import lzma
from pathlib import Path

import numpy as np

from .parts import RawDataset, RawSplit

# The training images, the test images and then the labels of both, all uint8.
FILE = Path(__file__).with_name("fashion_sample.xz")
SIZES = {"train": 5000, "test": 1000}
CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def read() -> RawDataset:
    data = np.frombuffer(lzma.decompress(FILE.read_bytes()), np.uint8)
    count = sum(SIZES.values())
    images, labels = data[:-count].reshape(count, 28, 28, 1), data[-count:]
    rows = {"train": slice(SIZES["train"]), "test": slice(SIZES["train"], count)}
    parts = {
        split: RawSplit(images[own], labels[own], "row {}".format) for split, own in rows.items()
    }
    return RawDataset(parts, class_names=CLASS_NAMES)
