"""Writes the step that `trainer` compiles for `cifar94`, with what a replay needs to check it.

python -m benchmarks.replay.export runs/replay.npz [--data_dir DIR]
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer import Config, UsageError
from trainer.devices.startup import load_tensorflow

from . import stablehlo
from .bundle import FED, FLOAT32, MIXED, RESIDENT, Bundle, Program, Weights
from .check import CHECK_STEPS

load_tensorflow()

import tensorflow as tf  # noqa: E402
from trainer.input import order  # noqa: E402
from trainer.input.loading import open_data  # noqa: E402

from trainer.assembly.experiment import Experiment, open_experiment  # noqa: E402
from trainer.audit import hlo  # noqa: E402
from trainer.data import Split  # noqa: E402
from trainer.engine import groups as parameter_groups  # noqa: E402
from trainer.randomness import ExampleDraws  # noqa: E402

PRESET = "cifar94"
LARGEST_BYTES = 64 << 20  # small enough to copy to any host


def export(source: Config, count: int, **flags: Any) -> Bundle:
    """`flags` change the preset, which trains on the first `count` images of `source`."""
    train = open_data(source)[1].dataset.train
    if not isinstance(train, Split) or len(train) < count:
        raise UsageError(f"{source.dataset} has no {count} stored images. Lower --images.")
    images, labels = map(np.asarray, train.take(np.arange(count)).arrays())
    config = Config(config=PRESET, dataset=(images, labels), devices="CPU:0", **flags)

    programs = []
    reached: dict[str, list[Weights]] = {MIXED: [], FLOAT32: []}
    for precision in reached:
        for mode in (RESIDENT, FED):
            with open_experiment(config.replace(precision=precision, input=mode, xla="on")) as made:
                programs.append(program_of(made))
        # TensorFlow's own kernels share no code with the replay, and are faster here than XLA's.
        with open_experiment(config.replace(precision=precision, xla="off")) as made:
            first = made.network.values()
            for _ in range(CHECK_STEPS):
                made.advance(1)
                reached[precision].append(made.network.values())

    positions = np.arange(made.schedule.steps * config.batch_size).reshape(-1, config.batch_size)
    ids, epochs = order.examples_at(positions, count, config.seed)
    description = (
        f"{PRESET}, widths {config.model_args['widths']}, batch {config.batch_size}, on the first "
        f"{count} of the {len(train)} training images of {source.dataset}, exported by TensorFlow "
        f"{tf.__version__} on a CPU"
    )
    recipe = recipe_of(made, ids, epochs)
    recipe["is_preset"] = config.model_args == Config(config=PRESET).model_args
    return Bundle(description, programs, images, labels, ids, epochs, recipe, first, reached)


def program_of(experiment: Experiment) -> Program:
    text = hlo.stablehlo(experiment)
    if calls := stablehlo.custom_calls(text):
        raise UsageError(
            f"The step calls {', '.join(calls)} outside XLA, which a GPU host may not have. "
            "Write that part of the model with other ops."
        )
    window, window_steps = experiment.inputs.window(0)
    window = window._replace(position=None)
    with tf.device(experiment.strategy.home):
        handles = experiment.loop.step_function.get_concrete_function(window, None).captured_inputs
    arguments = stablehlo.arguments(text)[len(tf.nest.flatten([window.first, window.replicas])) :]
    state = [
        np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        for handle, (_, dtype) in zip(handles, arguments, strict=True)
    ]
    places = {id(handle): place for place, handle in enumerate(handles)}
    weights = {path: places[id(own[0].handle)] for path, own in experiment.state.weights.items()}
    config = experiment.config
    return Program(config.precision, config.input, text, window_steps, state, weights)


def recipe_of(experiment: Experiment, ids: np.ndarray, epochs: np.ndarray) -> dict[str, Any]:
    """Read from the live model, so that PyTorch follows a change to the preset."""
    config, layer = experiment.config, experiment.task.model.get_layer
    groups = parameter_groups.assign(experiment.network)
    shift = config.model_args["shift"]
    draws = ExampleDraws(config.seed, tf.constant(epochs.ravel()), tf.constant(ids.ravel()))
    return {
        "activation": config.model_args["activation"],
        "centre": [layer("centre").scale, layer("centre").offset],
        "norm_momentum": layer("norm1a").momentum,
        "norm_epsilon": layer("norm1a").epsilon,
        "logit_scale": layer("logits").scale,
        "label_smoothing": config.label_smoothing,
        "shift": shift,
        "corners": draws.integers(2 * shift + 1, (2,)).numpy().reshape(*ids.shape, 2),
        "rates": np.array([float(experiment.schedule.rate(done)) for done in range(len(ids))]),
        "groups": [
            {
                "paths": [path for path in groups if groups[path] == group],
                "muon": group.optimizer is not None,
                "momentum": getattr(group.optimizer, "momentum", config.momentum),
                "rate_scale": group.rate_scale,
                "decay": config.weight_decay * group.decay_scale,
            }
            for group in dict.fromkeys(groups.values())
        ],
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path, help="the file to write")
    parser.add_argument("--dataset", default="cifar10", help="as in `python -m trainer`")
    parser.add_argument("--data_dir")
    parser.add_argument("--images", type=int, default=4096, help="how many go into the bundle")
    parser.add_argument("--batch_size", type=int, default=1024)
    parser.add_argument("--widths", type=int, nargs="+", help="default: the preset's")
    parser.add_argument("--steps", type=int, default=64, help="the length of a timed round")
    options = parser.parse_args(argv)
    if options.steps < CHECK_STEPS or min(options.images, *options.widths or [1]) < 1:
        parser.error(f"--images and --widths must be positive, and --steps at least {CHECK_STEPS}.")
    try:
        bundle = export(
            Config(config=PRESET, dataset=options.dataset, data_dir=options.data_dir),
            options.images,
            batch_size=options.batch_size,
            steps=options.steps,
            model_args=options.widths and {"widths": tuple(options.widths)},
        )
    except UsageError as error:
        parser.error(str(error))
    bundle.save(options.bundle)
    size = options.bundle.stat().st_size
    print(f"{options.bundle} ({size / 2**20:.1f} MiB): {bundle.description}.")
    print(f"Its {len(bundle.programs)} programs hold no custom call.")
    if size >= LARGEST_BYTES:
        print(f"That is over {LARGEST_BYTES >> 20} MiB. Lower --images to fit.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
