"""What every contender shares: the data, the settings, and the line protocol of its process."""

import sys
import time
from collections.abc import Callable, Mapping

import numpy as np

Run = Callable[[int], object]  # runs this many steps and waits for them
BATCH = {"mlp": 32, "cifar_cnn": 128, "resnet18": 32, "unet": 16}
RESNET_WIDTHS, UNET_WIDTHS = (64, 64, 128, 128, 256, 256, 512, 512), (32, 64, 128, 256)
RATE, MOMENTUM = 0.01, 0.9
LRN_RADIUS, LRN_ALPHA, LRN_BETA = 4, 0.001 / 9, 0.75


def pixels(model: str) -> tuple[np.ndarray, np.ndarray]:
    """Noise of the size of MNIST or CIFAR-10. A step's time does not depend on the values."""
    random = np.random.default_rng(0)
    shape = (60_000, 28, 28, 1) if model in ("mlp", "rbm") else (50_000, 32, 32, 3)
    return random.integers(0, 256, shape, np.uint8), random.integers(0, 10, shape[0])


def floats(model: str) -> tuple[np.ndarray, np.ndarray]:
    """Ready for the network. The peers are spared the cropping and scaling that our step does."""
    images, labels = pixels(model)
    if model == "mlp":
        return images.reshape(len(images), -1).astype(np.float32) / 255, labels
    if model == "resnet18":
        return images[:3200].astype(np.float32) / 255, labels[:3200]
    if model == "unet":  # with a class for each pixel
        images = images[:1280].reshape(-1, 64, 64, 3)
        return images.astype(np.float32) / 255, images[..., 0].astype(np.int64) % 10
    return (images[:12_800, 4:28, 4:28].astype(np.float32) - 127.5) / 74, labels[:12_800]


def serve(contenders: Mapping[str, Callable[[str], Run]]) -> None:
    """Builds the contender and model that the two arguments name, and then times it.

    Each line of input is a number of steps, and is answered with the seconds that they took.
    """
    answers, sys.stdout = sys.stdout, sys.stderr
    name, model = sys.argv[1:]
    run = contenders[name](model)
    for line in sys.stdin:
        started = time.perf_counter()
        own = run(int(line))  # a contender may leave its set-up out of its time
        seconds = own if isinstance(own, float) else time.perf_counter() - started
        print(seconds, file=answers, flush=True)
