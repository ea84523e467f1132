"""Writes the step that `trainer` compiles for a preset, with what a replay needs to check it.

python -m benchmarks.replay.export runs/replay.npz [--data_dir DIR]
python -m benchmarks.replay.export runs/gpt.npz --config shakespeare_gpu --dataset TEXT
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer import Config, UsageError
from trainer.devices.startup import load_tensorflow
from trainer.spmd.stablehlo import Module

from .bundle import FED, FLOAT32, MIXED, RESIDENT, Bundle, Program, Weights, thinned
from .check import CHECK_STEPS

load_tensorflow()

import tensorflow as tf  # noqa: E402
from trainer.input import order  # noqa: E402
from trainer.input.loading import open_data  # noqa: E402
from trainer.input.windows import Windows  # noqa: E402

from trainer.assembly.experiment import Experiment, open_experiment  # noqa: E402
from trainer.audit import hlo, stand_ins  # noqa: E402
from trainer.data import Split  # noqa: E402
from trainer.devices import card_specs  # noqa: E402
from trainer.engine.optim import groups as parameter_groups  # noqa: E402
from trainer.randomness import ExampleDraws  # noqa: E402

PRESET, GPT_PRESET = "cifar94", "shakespeare_gpu"
_GPT_STRIDE = 17  # or five copies of its weights would not fit
_NO_FUSED_ATTENTION, _FUSED_ATTENTION = "V100", "H100"  # cards to trace for
LARGEST_BYTES = 64 << 20  # small enough to copy to any host


def export(source: Config, count: int, **flags: Any) -> Bundle:
    """`flags` change the preset, which trains on the first `count` images of `source`."""
    train = open_data(source)[1].dataset.train
    if not isinstance(train, Split) or len(train) < count:
        raise UsageError(f"{source.dataset} has no {count} stored images. Lower --images.")
    images, labels = map(np.asarray, train.take(np.arange(count)).arrays())
    config = Config(config=PRESET, dataset=(images, labels), devices="CPU:0", **flags)

    programs = _programs(config)
    first, rounded, made = _steps_in(MIXED, config)
    # A CPU's float32 sums over a large batch are too coarse to judge a card's by.
    reached = {MIXED: rounded, FLOAT32: _steps_in("float64", config, first)[1]}
    ids, epochs = _order(made, count)
    description = (
        f"{PRESET}, widths {config.model_args['widths']}, batch {config.batch_size}, on the first "
        f"{count} of the {len(train)} training images of {source.dataset}, exported by TensorFlow "
        f"{tf.__version__} on a CPU"
    )
    recipe = recipe_of(made, ids, epochs)
    recipe["is_preset"] = config.model_args == Config(config=PRESET).model_args
    return Bundle(description, programs, images, labels, ids, epochs, recipe, first, reached)


def export_gpt(fused_attention: bool = False, **flags: Any) -> Bundle:
    """`flags` name the text, and change the preset.

    PyTorch could not draw our dropout's masks, and adds Adam's epsilon at another point. So there
    is no dropout, and an epsilon too small to matter.
    """
    config = Config(config=GPT_PRESET, devices="CPU:0", warmup_steps=0, adam_epsilon=1e-12, **flags)
    if Config(model_args=flags.get("model_args")).model_args.get("dropout"):
        raise UsageError("The replay has no dropout. Remove it from --model_args.")
    config = config.replace(model_args={**config.model_args, "dropout": 0.0})
    programs = _programs(config, _FUSED_ATTENTION if fused_attention else _NO_FUSED_ATTENTION)
    first, steps, made = _steps_in(FLOAT32, config)
    # At this size bfloat16 is too slow on a CPU that lacks it, so float32's weights serve both.
    reached = {each: [thinned(step, _GPT_STRIDE) for step in steps] for each in (MIXED, FLOAT32)}
    train = made.data.dataset.train
    assert isinstance(train, Windows)
    ids, epochs = _order(made, len(train))
    description = (
        f"{GPT_PRESET}, {config.model_args}, context {config.context}, batch {config.batch_size}, "
        f"on {config.dataset}, exported by TensorFlow {tf.__version__} on a CPU"
    )
    recipe = {"context": train.context, "heads": config.model_args["heads"], "rates": _rates(made)}
    recipe["epsilon"] = config.adam_epsilon
    return Bundle(
        description, programs, train.tokens, None, ids, epochs, recipe, first, reached, _GPT_STRIDE
    )


def _programs(config: Config, card: str = _NO_FUSED_ATTENTION) -> list[Program]:
    """As they are traced for that card."""
    programs = []
    for precision, mode in itertools.product((MIXED, FLOAT32), (RESIDENT, FED)):
        own, data = open_data(config.replace(precision=precision, input=mode, xla="on", tf32="off"))
        with stand_ins.imagined(own, data, card_specs.named(card)) as made:
            programs.append(program_of(made))
    return programs


def _steps_in(
    precision: str, config: Config, first: Weights | None = None
) -> tuple[Weights, list[Weights], Experiment]:
    """The first weights, those after each step of the check, and the closed experiment."""
    # TensorFlow's own kernels share no code with the replay, and are faster here than XLA's.
    with open_experiment(config.replace(precision=precision, xla="off")) as made:
        made.network.assign(first or {})
        first, reached = made.network.values(), []
        for _ in range(CHECK_STEPS):
            made.advance(1)
            reached.append({path: w.astype("float32") for path, w in made.network.values().items()})
    return first, reached, made


def _order(experiment: Experiment, examples: int) -> tuple[np.ndarray, np.ndarray]:
    steps, config = experiment.schedule.steps, experiment.config
    positions = np.arange(steps * config.batch_size).reshape(steps, -1)
    return order.examples_at(positions, examples, config.seed)


def _rates(experiment: Experiment) -> np.ndarray:
    schedule = experiment.schedule
    return np.array([float(schedule.rate(done)) for done in range(schedule.steps)])


def program_of(experiment: Experiment) -> Program:
    text = hlo.stablehlo(experiment)
    if calls := [name for name in Module(text).custom_calls if "cudnn$fmha" not in name]:
        raise UsageError(
            f"The step calls {', '.join(calls)} outside XLA, which a GPU host may not have. "
            "Write that part of the model with other ops."
        )
    window, window_steps = experiment.inputs.window(0)
    window = window._replace(position=None)
    with tf.device(experiment.strategy.home):
        handles = experiment.loop.step_function.get_concrete_function(window, None).captured_inputs
    arguments = Module(text).arguments[len(tf.nest.flatten([window.first, window.replicas])) :]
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
        "rates": _rates(experiment),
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path, help="the file to write")
    parser.add_argument("--config", choices=(PRESET, GPT_PRESET), default=PRESET)
    parser.add_argument("--dataset", help="default: the preset's")
    parser.add_argument("--batch_size", type=int, help=f"default: 1024, or that of {GPT_PRESET}")
    parser.add_argument("--steps", type=int, default=64, help="the length of a timed round")
    cifar, gpt = (parser.add_argument_group(f"for {name}") for name in (PRESET, GPT_PRESET))
    cifar.add_argument("--data_dir")
    cifar.add_argument("--images", type=int, help="how many go into the bundle; default: 4096")
    cifar.add_argument("--widths", type=int, nargs="+", help="default: the preset's")
    gpt.add_argument("--model_args", help="as in `python -m trainer`")
    gpt.add_argument("--context", type=int, help="default: the preset's")
    fused = "call cuDNN's kernel in bfloat16; the bundle then runs only on a GPU"
    gpt.add_argument("--fused_attention", action="store_true", default=None, help=fused)
    return parser


def _bundle(preset: str, **flags: Any) -> Bundle:
    """`flags` are those that were typed."""
    of_gpt = "model_args", "context", "fused_attention"
    foreign = of_gpt if preset == PRESET else ("data_dir", "images", "widths")
    if idle := [name for name in foreign if name in flags]:
        raise UsageError(f"--{idle[0]} does not apply to --config {preset}. Drop it.")
    if preset == GPT_PRESET:
        return export_gpt(**flags)
    source = {name: flags.pop(name) for name in ("dataset", "data_dir") if name in flags}
    images, widths = flags.pop("images", 4096), flags.pop("widths", None)
    if min(images, *widths or [1]) < 1:
        raise UsageError("--images and --widths must be positive.")
    flags = {"batch_size": 1024, "model_args": widths and {"widths": tuple(widths)}} | flags
    return export(Config(config=PRESET, **source), images, **flags)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = {name: v for name, v in vars(parser.parse_args(argv)).items() if v is not None}
    if flags["steps"] < CHECK_STEPS:
        parser.error(f"The check needs --steps at least {CHECK_STEPS}.")
    path = flags.pop("bundle")
    try:
        bundle = _bundle(flags.pop("config"), **flags)
    except UsageError as error:
        parser.error(str(error))
    bundle.save(path)
    size = path.stat().st_size
    print(f"{path} ({size / 2**20:.1f} MiB): {bundle.description}.")
    but = " but cuDNN's attention" if "fused_attention" in flags else ""
    print(f"Its {len(bundle.programs)} programs hold no custom call{but}.")
    if size >= LARGEST_BYTES:
        print(f"That is over {LARGEST_BYTES >> 20} MiB. Use less data to fit.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
