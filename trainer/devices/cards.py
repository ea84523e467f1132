"""Which physical card is behind one of TensorFlow's GPUs.

TensorFlow numbers only the cards that are visible to it, and a split card counts once for each
part. CUDA's ordinal counts all the cards that CUDA_VISIBLE_DEVICES leaves.
"""

import os
import socket

import tensorflow as tf

from trainer.base import device_names
from trainer.devices import driver, nvml


def visible() -> list[int]:
    """CUDA's ordinal of each card that TensorFlow may use."""
    return [device_names.index(gpu.name) for gpu in tf.config.get_visible_devices("GPU")]


def behind(device: str) -> nvml.Card | None:
    """What NVML says of the card of a logical device such as `GPU:1`."""
    ordinal = _ordinal(device)
    return None if ordinal is None else nvml.card(ordinal)


def capacity(device: str) -> int | None:
    """The bytes that a logical device may take: its limit, or else its card's size, if known."""
    limits = [
        part and part.memory_limit
        for gpu in tf.config.get_visible_devices("GPU")
        for part in tf.config.get_logical_device_configuration(gpu) or [None]
    ]
    card = behind(device)
    megabytes = dict(enumerate(limits)).get(device_names.index(device)) or (card and card.total_mb)
    return int(megabytes) << 20 if megabytes else None


def identity(device: str) -> str:
    """Equal in two processes, on any machines, if their devices are on the same card."""
    ordinal = _ordinal(device) or 0
    if uuid := driver.uuid(ordinal, of_slice=False):
        return uuid
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{socket.gethostname()}/{named.split(',')[ordinal].strip() if named else ordinal}"


def _ordinal(device: str) -> int | None:
    ordinals = [
        device_names.index(gpu.name)
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [None]
    ]
    return dict(enumerate(ordinals)).get(device_names.index(device))
