"""Time a step: us beside the peers on one network, batch and data, and our three input modes."""

import argparse
import contextlib
import itertools
import os

import numpy as np

from benchmarks.racing import Stable, hardware, spread
from trainer.base.console import table
from trainer.config.layers import BUILT_IN_MODELS

_PEERS = (
    *("bare TensorFlow loop", "fit, default", "fit, tuned", "fit, tuned, XLA"),
    *("stock MirroredStrategy loop", "PyTorch, eager", "PyTorch, compiled", "JAX, jitted"),
)
_FIELDS = {
    "mlp": ("trainer", *_PEERS),
    "cifar_cnn": (
        "trainer --towers=2",
        "trainer",
        *_PEERS,
        "tuned fit on our layers",
        "MirroredStrategy loop, our threads",
    ),
    "gpt": (
        *("trainer", "trainer --towers=2", "trainer, stock layers"),
        *("fit, XLA, our layers", "PyTorch, eager", "PyTorch, compiled", "JAX, jitted"),
    ),
    **dict.fromkeys(
        ("resnet18", "unet"),
        ("trainer", "trainer --towers=2", "fit, tuned", "PyTorch, eager", "PyTorch, compiled"),
    ),
}
_IN_PLACE = ("trainer.fit", "fit, default"), ("trainer.distribute", "train_on_batch")
_INPUTS = ("trainer", "trainer --input=stream", "trainer --input=feed")


def _flops(rows: int, multiply_adds: list[int]) -> int:
    """Forward, and two products backward, except that the first layer needs no input gradient."""
    return 2 * rows * (3 * sum(multiply_adds) - multiply_adds[0])


_FLOPS = {
    "mlp": _flops(32, [784 * 128, 128 * 10]),
    "cifar_cnn": _flops(128, [24 * 24 * 75 * 64, 12 * 12 * 1600 * 64, 2304 * 384, 384 * 192, 1920]),
    "gpt": _flops(12 * 64, [0, *[12 * 128 * 128 + 2 * 64 * 128] * 4, 128 * 65]),
}


def _print(title: str, times: dict[str, np.ndarray]) -> None:
    first = next(iter(times))
    rows = [[name, spread(each), spread(each / times[first])] for name, each in times.items()]
    print("\n" + table([[title, "ms a step", f"time over `{first}`'s"], *rows]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers_python",
        default=os.environ.get("TRAINER_PEERS_PYTHON"),
        help="an interpreter with torch and jax",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        default=list(_FIELDS),
        choices=list(_FIELDS),
        help="models to race the peers on",
    )
    parser.add_argument(
        "--inputs",
        nargs="*",
        default=BUILT_IN_MODELS,
        choices=BUILT_IN_MODELS,
        help="models to race the input modes on",
    )
    parser.add_argument(
        "--in_place",
        nargs="*",
        default=["mlp", "cifar_cnn"],
        choices=["mlp", "cifar_cnn"],
        help="models to race trainer.fit and trainer.distribute on",
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.6, help="the length of one turn")
    options = parser.parse_args()

    print(
        f"{hardware()}. Medians and quartiles of {options.rounds} rounds; ratios are within rounds."
    )
    with contextlib.closing(Stable(options.peers_python)) as stable:
        for model in options.peers:
            names = [name for name in _FIELDS[model] if stable.has(name)]
            times = stable.race([*names, "matmul"], model, options.rounds, options.seconds)
            machine = 2 * 2048**3 / times.pop("matmul") / 1e6
            _print(model, times)
            if absent := [name for name in _FIELDS[model] if name not in names]:
                print(f"Not installed (see --peers_python): {'; '.join(absent)}.")
            if model not in _FLOPS:
                continue
            ours = _FLOPS[model] / times[names[0]] / 1e6
            print(
                f"GFLOP/s: ours {spread(ours)}, a 2048 matmul {spread(machine)}; our share "
                f"{spread(ours / machine)}"
            )
        for model, pair in itertools.product(options.in_place, _IN_PLACE):
            _print(model, stable.race(pair, model, options.rounds, options.seconds))
        for model in options.inputs:
            fed_singly = ["trainer --input=feed --steps_per_loop=1"] * (model == "mlp")
            _print(
                model, stable.race([*_INPUTS, *fed_singly], model, options.rounds, options.seconds)
            )


if __name__ == "__main__":
    main()
