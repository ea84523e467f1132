"""`bench`: the speed of single ops, of copies, and of a model on each set of devices."""

from dataclasses import dataclass
from typing import Any

from trainer.base import console, device_names, files
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation, groups
from trainer.cluster import discovery
from trainer.config import schema, values
from trainer.config.flag import flag
from trainer.config.schema import Config
from trainer.devices import layout
from trainer.devices.startup import load_tensorflow

_SUITES = ("ops", "copy", "model")
_SIZES, _DTYPES = (256, 1024, 4096), ("float16", "bfloat16", "float32", "float64")
_COPY_MB, _KERNEL_SECONDS, _MODEL_SECONDS = 64, 0.1, 3.0
_ENDLESS = 10**8  # steps, so that no measurement meets the end of the schedule
_OF_ALL_SUITES = tuple(
    name
    for name in groups(schema.RUNTIME)
    if name not in ("soft_placement", "log_device_placement")
)
_OF_THE_MODEL = (
    *groups(schema.MODEL, schema.DATA, schema.INPUT, schema.EXECUTION),
    *("strategy", "variable_device", "reduce", "pack_bytes", "reduce_dtype", "place"),
    *("batch_size", "grad_accum", "optimizer", "momentum", "nesterov", "learning_rate"),
    *("adam_beta_1", "adam_beta_2", "adam_epsilon", "class_weight", "sync_batch_norm"),
    *("weight_decay", "clip_norm", "ema", "label_smoothing", "seed", "soft_placement", "config"),
)


def _device_set(value: Any) -> tuple[str, ...]:
    return tuple(map(device_names.short, str(value).split("+")))


@dataclass(frozen=True)
class Options:
    suites: tuple[str, ...] = flag(
        _SUITES, values.listed(values.choice(*_SUITES)), "What to time: ops, copy, model."
    )
    devices: tuple[tuple[str, ...], ...] = flag(
        (),
        values.listed(_device_set),
        "Sets of devices, such as CPU:0,GPU:0,GPU:0+GPU:1. Default: the CPU, then 1, 2, 4, ... "
        "GPUs.",
    )
    prices: tuple[float, ...] = flag(
        (), values.listed(values.number()), "The price of an hour on each set, in order."
    )
    sizes: tuple[int, ...] = flag(
        (),
        values.listed(values.integer(1, 32768)),
        "The sides of the matrices. Default: 256,1024,4096, less those that take over a second.",
    )
    dtypes: tuple[str, ...] = flag(
        (), values.listed(values.choice(*_DTYPES)), f"Their types. Default: {','.join(_DTYPES)}."
    )
    copy_mb: int | None = flag(
        None, values.integer(1, 8000), f"The size of a copy. Default: {_COPY_MB}."
    )
    seconds: float | None = flag(
        None,
        values.positive,
        f"The time to spend on a figure. Default: {_KERNEL_SECONDS}, and {_MODEL_SECONDS:g} for "
        "the model.",
    )
    json: bool = flag(False, values.boolean, "Print the figures as JSON.")


def _run(invocation: Invocation) -> int:
    from trainer.input.loading import open_data

    options = invocation.options
    _refuse_idle_flags(options, invocation.flags)
    config, data = Config(**invocation.flags, steps=_ENDLESS), None
    if discovery.is_wanted(config):
        raise UsageError("`bench` times this machine alone. Use --strategy=mirrored.")
    if config.strategy == "spmd":
        raise UsageError("`bench` varies the towers, and `spmd` has none. `tune` times its meshes.")
    if "model" in options.suites:
        config, data = open_data(config)
        if options.prices and not data.examples:
            raise UsageError("A generator has no epochs to put a price on. Drop --prices.")
    load_tensorflow()
    from trainer.bench import kernels, text, throughput
    from trainer.devices import setup

    sets, devices = _device_sets(options)
    if options.prices and len(options.prices) != len(sets):
        raise UsageError(
            f"--prices has {console.plural(len(options.prices), 'price')}. Give one for each set "
            f"of devices: {', '.join(map('+'.join, sets))}."
        )
    configs = [config.replace(devices=each) for each in sets] if data else []
    runtime = {name: getattr(config, name) or None for name in _OF_ALL_SUITES}
    # Logical devices must all exist before the first op runs.
    named = {*devices, *(device for each in configs for device in layout.named_devices(each))}
    setup.configure(Config(devices=sorted(named), batch_size=len(named), **runtime))

    results: dict[str, Any] = {"format_version": 1}

    def report(suite: str, rows: Any, describe: Any, title: str = "") -> None:
        results[suite] = list(rows)
        if not options.json:
            console.say(f"{title}{describe(results[suite])}\n")

    seconds = options.seconds or _KERNEL_SECONDS
    if "ops" in options.suites:
        sizes, dtypes = set(options.sizes or _SIZES), dict.fromkeys(options.dtypes or _DTYPES)
        rows = kernels.ops(devices, sorted(sizes), list(dtypes), seconds, skip=not options.sizes)
        report("ops", rows, text.ops)
    if "copy" in options.suites:
        report("copy", kernels.copies(devices, options.copy_mb or _COPY_MB, seconds), text.copies)
    if data:
        seconds = options.seconds or _MODEL_SECONDS
        timed = list(throughput.throughput(configs, data, options.prices, seconds))
        results["trained"] = {
            name: getattr(config, name) for name in ("model", "dataset", "batch_size", "strategy")
        } | {"precision": " then ".join(dict.fromkeys(row["precision"] for row in timed))}
        title = "{model} on {dataset}, batch {batch_size}, {strategy}, {precision}\n"
        report("model", timed, text.models, title.format(**results["trained"]))
    if options.json:
        console.say(files.to_json(results, indent=2))
    return 0


def _refuse_idle_flags(options: Options, flags: dict[str, Any]) -> None:
    if not options.suites:
        raise UsageError(f"--suites is empty. Name some of {', '.join(_SUITES)}.")
    given = flags | {name: value for name, value in vars(options).items() if value}
    needs = {"ops": ("sizes", "dtypes"), "copy": ("copy_mb",), "model": ("prices", *_OF_THE_MODEL)}
    for suite, flag_names in needs.items():
        if suite not in options.suites and (idle := [name for name in flag_names if name in given]):
            raise UsageError(
                f"--{idle[0]} would have no effect: it is for the {suite} suite. "
                "Add that to --suites, or drop the flag."
            )


def _device_sets(options: Options) -> tuple[list[tuple[str, ...]], list[str]]:
    """The sets for the model, and the single devices for ops and copies."""
    import tensorflow as tf

    if options.devices:
        return list(options.devices), list(dict.fromkeys(sum(options.devices, ())))
    gpus = [f"GPU:{index}" for index in range(len(tf.config.get_visible_devices("GPU")))]
    counts = [n for n in range(1, len(gpus) + 1) if n.bit_count() == 1 or n == len(gpus)]
    larger = [tuple(gpus[:count]) for count in counts] or [(device_names.HOST, "CPU:1")]
    return [(device_names.HOST,), *larger], [device_names.HOST, *gpus]


COMMAND = Command(
    summary="Time ops and copies on each device, and a model on each set of devices.",
    example="python -m trainer bench --model=mlp --devices=CPU:0,GPU:0 --prices=0.10,1.20",
    run=_run,
    flags=(*_OF_THE_MODEL, *_OF_ALL_SUITES),
    options=Options,
)
