"""Every flag of a training run, as one frozen config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.base import device_names, stores
from trainer.config import layers, rules
from trainer.config import mesh as meshes
from trainer.config import values as v
from trainer.config.flag import Condition, flag, flags_of
from trainer.config.flag import Trait as T

MODEL, DATA, INPUT, PLACEMENT = "Model", "Data", "Input", "Placement"
RUNTIME, WORKERS, TRAINING, EXECUTION, RUN = "Runtime", "Workers", "Training", "Execution", "Run"


def _when(name: str, *allowed: str) -> Condition:
    return Condition(
        lambda config: getattr(config, name) in allowed, f"--{name}={'|'.join(allowed)}"
    )


def _variable_device(value: Any) -> str:
    return value if value == "balanced" else device_names.short(value)


_named_model = v.name_or_reference(*layers.BUILT_IN_MODELS)


def _model(value: Any) -> str:
    """A folder with a config.json becomes `hf:` and its absolute path."""
    name = v.text(value)
    place = Path(name.removeprefix("hf:")).expanduser()
    if name not in layers.BUILT_IN_MODELS and os.path.isfile(place / "config.json"):
        return f"hf:{place.absolute()}"
    return name if layers.is_pretrained(name) else _named_model(name)


_model.valid = (*_named_model.valid, "hf:NAME", "FOLDER")  # type: ignore[attr-defined]


def _checkpoint(value: Any) -> str:
    if stores.is_url(value):
        return v.text(value)
    run, step = layers.checkpoint_in(v.text(value))
    return f"{run.absolute()}{f'@{step}' if step else ''}"


def _named_sets(value: Any) -> Mapping[str, Any]:
    given = v.keywords(value)
    if wrong := [name for name in given if not name.isidentifier() or name == "split"]:
        raise ValueError(f"{wrong[0]!r} cannot name a set. Use another word.")
    return v.keywords({n: layers.absolute(FLAGS["test_dataset"], str(p)) for n, p in given.items()})


def _lengths(value: Any) -> tuple[int, ...]:
    lengths = v.listed(v.integer(1))(value)
    if list(lengths) != sorted(set(lengths)):
        raise ValueError("each length must be greater than the one before.")
    return lengths


_CLUSTER = _when("strategy", "multi_worker", "sharded", "spmd")
_HOLD_OUT = Condition(
    lambda c: c.validation_split or c.test_split, "--validation_split or --test_split"
)
_LORA = Condition(lambda c: c.lora, "--lora")
_NOTHING: Mapping[str, Any] = v.keywords({})
_COUNT = v.integer(1)
_ROWS = v.integer(1, 2**24)  # up to which float32 counts exactly
_EPOCHS = v.number(0, 1e10, open_low=True)  # so that examples can be counted in int64
_ADAMS = "adam", "adamw", "lazy_adam"


@dataclass(frozen=True, init=False)
class Config:
    """The flags of a run, to pass to `train`: `Config(model="mlp", towers=2)`.

    Every flag of `python -m trainer` is a keyword here and a read-only attribute of the result.
    `python -m trainer --helpfull` and docs/flags.md describe each. Values are resolved as on the
    command line, each source overriding the one before: the defaults, the model's `RECIPE`, the
    preset or flagfile that `config` names, and the keywords. Making a config opens no data and
    does not load TensorFlow.

    Args:
        **flags: Each value is either the command line's text or its Python form: `"flip,shift"` or
            `["flip", "shift"]`, `"hidden=64"` or `{"hidden": 64}`, a string or a `Path`. None
            counts as not given. Four flags also take objects, and their attributes then hold a
            name for the object. `model` may be a function of a `DataSpec` that returns a Keras
            model or a `Task`. `optimizer` may be a function of `learning_rate` that returns a
            Keras optimizer. `lr_schedule` may be a function of `step` and `steps`, or a Keras
            `LearningRateSchedule`. `dataset` may be whatever a data function returns, such as
            `(x, y)` or a `Dataset`.

    Raises:
        UsageError: A flag is unknown, has a bad value, contradicts another, or needs a setting
            that the run does not have, as `momentum` needs `optimizer="momentum"`.
    """

    # fmt: off
    model: str = flag("cifar_cnn", _model,
        "The model: a built-in one, your function of the data's spec, or a language model from "
        "the Hugging Face Hub or a folder.", MODEL,
        traits=T.WEIGHTS | T.PATH | T.CODE | T.REOPENS)
    model_args: Mapping[str, Any] = flag(_NOTHING, v.keywords,
        "key=value,... for the model's function.", MODEL, traits=T.WEIGHTS | T.REOPENS)
    embeddings: str | None = flag(None, v.text,
        "Word vectors, a text SavedModel or hf:NAME, for a model that takes `embeddings`.", MODEL,
        traits=T.WEIGHTS | T.PATH | T.REOPENS)
    init_from: str | None = flag(None, v.text,
        "A run folder, or a .npz, .keras, .weights.h5 or .safetensors file, whose weights this "
        "run starts from.", MODEL, traits=T.WEIGHTS | T.PATH)
    fork_from: str | None = flag(None, _checkpoint,
        "RUN or RUN@STEP: goes on from that checkpoint in a new folder, with its flags, step, "
        "optimizer state and place in the data. Flags that are given take the place of its own.",
        MODEL, traits=T.WEIGHTS | T.PATH)
    lora: int | None = flag(None, _COUNT,
        "Freeze the model, and train adapters of this rank beside its dense layers.", MODEL,
        traits=T.WEIGHTS | T.REOPENS)
    lora_alpha: float | None = flag(None, v.number(0, open_low=True),
        "An adapter's output is multiplied by this over the rank. Default: the rank.", MODEL,
        _LORA, traits=T.WEIGHTS | T.REOPENS)
    lora_layers: tuple[str, ...] = flag((), v.listed(v.text),
        "Patterns for the layers whose dense layers get adapters. Default: all.", MODEL,
        _LORA, traits=T.WEIGHTS | T.REOPENS)
    lora_except: tuple[str, ...] = flag((), v.listed(v.text),
        "Patterns for layers that are trained whole beside the adapters, such as a new head.",
        MODEL, _LORA, traits=T.WEIGHTS | T.REOPENS)
    freeze: tuple[str, ...] = flag((), v.listed(v.text),
        "Patterns for layers that are not trained.", MODEL, traits=T.WEIGHTS)

    dataset: str = flag("fashion_sample", v.text,
        "A name, a path or FILE.py:NAME. Default: the model's own.", DATA,
        traits=T.PATH | T.REOPENS)
    data_dir: str | None = flag(None, v.text,
        "Where a named data set's files are.", DATA, traits=T.PATH | T.OF_DATASET | T.REOPENS)
    test_dataset: str | None = flag(None, v.text,
        "A path with the test examples.", DATA, traits=T.PATH | T.OF_DATASET | T.REOPENS)
    eval_sets: Mapping[str, Any] = flag(_NOTHING, _named_sets,
        "NAME=PATH,... for more data to evaluate on, whose figures are recorded as eval_NAME.",
        DATA, traits=T.AGREED)
    input_columns: tuple[str, ...] = flag((), v.listed(v.text),
        "The columns or features that are inputs.", DATA, traits=T.OF_DATASET | T.REOPENS)
    label_column: str | None = flag(None, v.text,
        "The column or feature that is the label, several of a table's, or `none`.", DATA,
        traits=T.OF_DATASET | T.REOPENS)
    table_inputs: str = flag("auto", v.choice("auto", "features", "raw"),
        "A table's columns as one scaled vector (features), or as they are (raw). auto gives "
        "features to mlp, and to any model if there are categories, dates or empty cells.", DATA,
        traits=T.REOPENS)
    image_size: int | None = flag(None, _COUNT,
        "Resize images to this side.", DATA, traits=T.REOPENS)
    pixels: str = flag("auto", v.choice("auto", "scale", "raw"),
        "Whether bytes in arrays of two or more axes are divided by 255. auto: pictures are, "
        "unless the model expects 0 to 255.", DATA, traits=T.WEIGHTS | T.REOPENS)
    dataset_args: Mapping[str, Any] = flag(_NOTHING, v.keywords,
        "key=value,... for the data's reader.", DATA, traits=T.OF_DATASET | T.REOPENS)
    validation_split: float = flag(0.0, v.fraction,
        "The share of training data to hold out for validation.", DATA,
        traits=T.WEIGHTS | T.REOPENS)
    test_split: float = flag(0.0, v.fraction,
        "The share to hold out for test, where the source has no test set.", DATA,
        traits=T.WEIGHTS | T.REOPENS)
    split_seed: int = flag(0, v.integer(0),
        "The seed of the held-out splits.",
        DATA, _HOLD_OUT, traits=T.WEIGHTS | T.REOPENS)
    stratify: bool = flag(False, v.boolean,
        "Take whole-number labels for classes when rows are held out, so that training keeps "
        "each one, however rare.", DATA, _HOLD_OUT, traits=T.WEIGHTS | T.REOPENS)
    augment: tuple[str, ...] = flag((), v.listed(v.choice("crop", "flip", "shift")),
        "Image augmentation on top of the task's own: crop (a random part of the image's file, "
        "resized), flip, shift (up to 1/8 of the side).", DATA,
        traits=T.WEIGHTS | T.REOPENS)
    crop_area: float = flag(0.08, v.fraction,
        "The least share of an image's area that a random crop keeps.", DATA,
        Condition(lambda c: "crop" in c.augment, "--augment=crop"), traits=T.WEIGHTS)
    length_buckets: tuple[int, ...] = flag((), _lengths,
        "Rising lengths, such as 16,32,64. Each batch has sequences of one bucket, padded to its "
        "length.", DATA, traits=T.WEIGHTS | T.REOPENS)
    context: int | None = flag(None, _COUNT,
        "Read --dataset as a plain text for a language model, in windows of this many tokens.",
        DATA, traits=T.WEIGHTS | T.REOPENS)
    tokenizer: str | None = flag(None, v.text,
        "A tokenizer.json that cuts that text into tokens. Default: a token is a character.",
        DATA, Condition(lambda c: c.context, "--context"), traits=T.PATH | T.REOPENS)

    input: str = flag("auto", v.choice("auto", "resident", "stream", "feed"),
        "Device variables, tf.data, or batches from Python. auto: resident if the data fits.",
        INPUT)
    resident_split: bool = flag(False, v.boolean,
        "Split resident data between replicas in place of copying it. This changes the order.",
        INPUT, _when("input", "auto", "resident"), traits=T.WEIGHTS, needs_replicas=bool)
    feed_workers: int = flag(0, v.integer(0, 256),
        "Processes that run a generator. 0: one background thread.",
        INPUT, _when("input", "auto", "feed"))
    rebatch: bool = flag(False, v.boolean,
        "Cut a pipeline's batches anew, to one shape: the next pass fills up a short one, and "
        "sequences and ragged or sparse tensors are filled with zeros.", INPUT,
        traits=T.REOPENS)
    deterministic_input: bool | None = flag(None, v.boolean,
        "Have a pipeline's parallel stages take turns where they draw or run Python, so that it "
        "repeats itself. Default: in a cluster and under --reduce=ordered.", INPUT,
        traits=T.AGREED)

    strategy: str = flag(
        "towers", v.choice("towers", "replicated", "mirrored", "multi_worker", "sharded", "spmd"),
        "Where variables live and how sums are taken. sharded: each variable and its optimizer "
        "state have one owner among all replicas of all workers. spmd: XLA's partitioner splits "
        "the step over a --mesh.", PLACEMENT, needs_replicas=lambda name: name == "sharded")
    mesh: Mapping[str, int] = flag(_NOTHING, meshes.shape,
        "AXIS=DEVICES,... over all workers. data splits the batch; fsdp, the weights and the "
        "optimizer's state too; model, each layer's arithmetic; sequence, the positions. Default: "
        "every card along data.", PLACEMENT, _when("strategy", "spmd"), traits=T.AGREED)
    layout: tuple[str, ...] = flag((), meshes.rules,
        "PATTERN=AXES,... says which of the mesh's axes split each axis of some weights, as in "
        "up/kernel=fsdp:model or table=model:-. The first match wins.", PLACEMENT,
        _when("strategy", "spmd"), traits=T.AGREED)
    towers: int | None = flag(None, v.integer(1, 64),
        "Replicas in this process. Default: 1, or one for each of --devices.", PLACEMENT,
        sets="replicas")
    devices: tuple[str, ...] = flag((), v.listed(device_names.short),
        "The replicas' devices, such as GPU:0,GPU:1. Under --pipeline, the stages of one tower "
        "and then of the next.", PLACEMENT, sets="replicas")
    pipeline: int = flag(1, v.integer(1, 64),
        "Devices in each tower. The layers are cut into this many stages, in which the "
        "--grad_accum micro-batches overlap.", PLACEMENT, traits=T.AGREED)
    pipeline_cuts: tuple[str, ...] = flag((), v.listed(v.text),
        "The layer with which each stage after the first begins. Default: stages of balanced cost.",
        PLACEMENT, Condition(lambda c: c.pipeline > 1, "--pipeline=2 or more"),
        traits=T.AGREED)
    variable_device: str | None = flag(None, _variable_device,
        "A device for the variables, or `balanced`. Default: the first tower's.",
        PLACEMENT, _when("strategy", "towers", "multi_worker"),
        needs_replicas=lambda device: device == "balanced")
    reduce: str = flag("auto", v.choice("auto", "add_n", "ring", "nccl", "hierarchical", "ordered"),
        "How gradients are summed. auto: nccl between whole GPUs. ordered: in one fixed order, for "
        "the same bits under every strategy.", PLACEMENT, traits=T.AGREED,
        needs_replicas=lambda way: way not in ("auto", "ordered"))
    pack_bytes: int = flag(0, v.integer(0),
        "Gradients smaller than this travel as one tensor, and the rest alone. 0: the default "
        "buckets.",
        PLACEMENT, _when("strategy", "replicated"), needs_replicas=bool)
    reduce_dtype: str | None = flag(None, v.choice("float16", "bfloat16"),
        "Send gradients in half precision. This changes the rounding.",
        PLACEMENT, _when("strategy", "replicated"), traits=T.ROUNDING, needs_replicas=bool)
    place: tuple[str, ...] = flag((), device_names.rules,
        "PATTERN=DEVICE,... pins layers by name. * and ? are wildcards.", PLACEMENT,
        traits=T.AGREED)
    remat: tuple[str, ...] = flag((), v.listed(v.text),
        "PATTERN,... of layers whose activations are recomputed in the backward pass, in place of "
        "being kept.", PLACEMENT, traits=T.AGREED)

    soft_placement: bool = flag(True, v.boolean,
        "Let an op with no kernel for its device run elsewhere.", RUNTIME)
    log_device_placement: bool = flag(False, v.boolean,
        "Have TensorFlow log each op's device.", RUNTIME)
    intra_op_threads: int | None = flag(None, v.integer(1, 4096),
        "Threads within an op. Default: one for each core; on the command line, 1 if CPU towers "
        "fill the cores.", RUNTIME)
    inter_op_threads: int | None = flag(None, v.integer(1, 4096),
        "Ops that run at once. Default: TensorFlow's.", RUNTIME)
    gpu_memory_growth: bool = flag(False, v.boolean,
        "Take GPU memory as needed, not all at the start.", RUNTIME, sets="GPU memory")
    gpu_memory_mb: int | None = flag(None, _COUNT,
        "The most memory to take of each card.", RUNTIME, sets="GPU memory")
    gpu_memory_fraction: float | None = flag(None, v.number(0, 1, open_low=True),
        "The same, as a share of the card.", RUNTIME, sets="GPU memory")

    workers: tuple[str, ...] = flag((), v.listed(v.address),
        "HOST:PORT,... of all workers. Default: TF_CONFIG, then torchrun, MPI or Slurm.", WORKERS,
        _CLUSTER, traits=T.ONE_START, sets="cluster")
    worker_index: int | None = flag(None, v.integer(0),
        "This process's place in --workers. 0 is the chief.", WORKERS, _CLUSTER, traits=T.ONE_START)
    local_workers: int | None = flag(None, v.integer(1, 64),
        "Start this many workers on this machine.", WORKERS, _CLUSTER, sets="cluster")
    listen: str = flag("private", v.choice("private", "public", "all"),
        "Where a worker's port, through which anyone can run code, is open. private: on the "
        "interface of its own address, which must not be public. public: there, even if it is. "
        "all: on every interface.", WORKERS, _CLUSTER, traits=T.ONE_START)
    worker_timeout: float = flag(300.0, v.seconds,
        "Seconds to wait for a missing, dead or frozen worker.", WORKERS, _CLUSTER)

    batch_size: int = flag(128, _ROWS,
        "The global batch of one update.", TRAINING, traits=T.WEIGHTS | T.REOPENS)
    grad_accum: int = flag(1, v.integer(1, 1024),
        "Micro-batches that each replica runs in turn.", TRAINING, traits=T.AGREED)
    steps: int | None = flag(None, _COUNT,
        "The schedule's length in steps.", TRAINING, traits=T.AGREED, sets="length")
    epochs: float | None = flag(5.0, _EPOCHS,
        "The schedule's length in epochs.", TRAINING, traits=T.AGREED, sets="length")
    optimizer: str = flag(
        "adam",
        v.name_or_reference("sgd", "momentum", *_ADAMS, "muon", rules.COMPILED),
        "The update rule. Yours is called with `learning_rate`. Unless it is set, a compiled model "
        "keeps its own.", TRAINING, traits=T.WEIGHTS | T.PATH | T.CODE | T.COMPILE)
    momentum: float = flag(0.9, v.fraction,
        "The share of the velocity that is kept.", TRAINING, _when("optimizer", "momentum"),
        traits=T.WEIGHTS)
    nesterov: bool = flag(False, v.boolean,
        "Use Nesterov's form of momentum.", TRAINING, _when("optimizer", "momentum"),
        traits=T.WEIGHTS)
    adam_beta_1: float = flag(0.9, v.fraction,
        "The share of Adam's mean gradient that is kept.", TRAINING, _when("optimizer", *_ADAMS),
        traits=T.WEIGHTS)
    adam_beta_2: float = flag(0.999, v.fraction,
        "The share of Adam's mean square that is kept.", TRAINING, _when("optimizer", *_ADAMS),
        traits=T.WEIGHTS)
    adam_epsilon: float = flag(1e-7, v.positive,
        "Added to the root of Adam's mean square.", TRAINING, _when("optimizer", *_ADAMS),
        traits=T.WEIGHTS)
    learning_rate: float = flag(0.001, v.number(),
        "The peak rate. Unless it is set, a compiled optimizer keeps its own.", TRAINING,
        traits=T.WEIGHTS | T.COMPILE)
    lr_schedule: str = flag(
        "constant", v.name_or_reference("constant", "cosine", "step", "linear", "wsd"),
        "How the rate falls after warm-up. wsd: it is stable, and then falls linearly. Yours is a "
        "function of `step` and `steps` that gives a share of the peak, or a Keras schedule.",
        TRAINING,
        traits=T.WEIGHTS | T.PATH | T.CODE | T.COMPILE)
    warmup_steps: int | None = flag(None, v.integer(0),
        "Steps over which the rate rises to its peak.", TRAINING, sets="warm-up")
    warmup_fraction: float | None = flag(None, v.fraction,
        "The same, as a share of the schedule.", TRAINING, sets="warm-up")
    lr_final: float = flag(0.0, v.number(0, 1),
        "The rate at the end, as a share of the peak.",
        TRAINING, _when("lr_schedule", "cosine", "linear", "wsd"), traits=T.WEIGHTS)
    lr_decay_fraction: float = flag(0.2, v.number(0, 1, open_low=True),
        "The last share of the schedule, over which the rate falls after it was stable.", TRAINING,
        _when("lr_schedule", "wsd"), traits=T.WEIGHTS)
    lr_decay_steps: int | None = flag(None, _COUNT,
        "Steps between drops. Default: a third of the schedule.",
        TRAINING, _when("lr_schedule", "step"), sets="decay interval")
    lr_decay_epochs: float | None = flag(None, _EPOCHS,
        "The same, in epochs.", TRAINING, _when("lr_schedule", "step"), sets="decay interval")
    lr_decay_factor: float = flag(0.1, v.number(0, 1, open_low=True),
        "What each drop multiplies the rate by.", TRAINING, _when("lr_schedule", "step"),
        traits=T.WEIGHTS)
    weight_decay: float = flag(0.0, v.number(),
        "Added to the clipped gradient, times the weight. Decoupled under adamw, muon and a Keras "
        "optimizer with a decay of its own.", TRAINING, traits=T.WEIGHTS | T.COMPILE)
    clip_norm: float = flag(0.0, v.number(unbounded=True),
        "The largest norm of the summed gradient. 0: no clipping.", TRAINING,
        traits=T.WEIGHTS | T.COMPILE)
    ema: float = flag(0.0, v.fraction,
        "Evaluate a moving average of the weights, with this decay. 0: none.", TRAINING,
        traits=T.WEIGHTS)
    label_smoothing: float = flag(0.0, v.fraction,
        "Smoothing of the default cross-entropy, in training.", TRAINING,
        traits=T.WEIGHTS | T.REOPENS)
    sync_batch_norm: bool = flag(False, v.boolean,
        "Give every batch norm layer the statistics of the global batch.", TRAINING,
        traits=T.WEIGHTS)
    class_weight: Mapping[str, float] = flag(_NOTHING, v.class_weights,
        "CLASS=WEIGHT,... for the training loss, by a class's name or number. Others weigh 1.",
        TRAINING, traits=T.WEIGHTS)
    seed: int = flag(0, v.integer(0),
        "Decides initial weights, order, augmentation and random layers.", TRAINING,
        traits=T.WEIGHTS | T.REOPENS)

    precision: str = flag(
        "float32", v.choice("float32", "float64", "mixed_float16", "mixed_bfloat16", "auto"),
        "The type of the arithmetic. auto: mixed where the devices are faster in it, and else "
        "float32; a run that exists keeps its own.", EXECUTION, traits=T.WEIGHTS | T.REOPENS)
    loss_scale: float = flag(32768.0, v.number(1),
        "The first value of the dynamic loss scale.",
        EXECUTION, _when("precision", "mixed_float16"), traits=T.WEIGHTS)
    tf32: str = flag("auto", v.choice("auto", "on", "off"),
        "Let a GPU multiply float32 as TensorFloat-32: faster, with 10 bits of mantissa. auto: "
        "as TensorFlow has it, which is on.", EXECUTION, traits=T.ROUNDING)
    xla: str = flag("auto", v.choice("auto", "on", "off"),
        "Compile the step. auto: where that is faster.", EXECUTION, traits=T.AGREED)
    steps_per_loop: int | None = flag(None, v.integer(1, 1_000_000),
        "The most steps in one call. Default: a quarter of a second's worth.", EXECUTION)

    config: str | None = flag(None, v.text,
        "A preset's name or a flagfile's path.", RUN, traits=T.ONE_START)
    run_dir: str | None = flag(None, v.run_folder,
        "The run folder, or its s3://, gs:// or az:// URL; one that exists is resumed. Default: a "
        "new one under runs/.", RUN,
        traits=T.ONE_START)
    stop_after: int | None = flag(None, _COUNT,
        "Stop at this step as if interrupted.", RUN, traits=T.ONE_START | T.AGREED)
    reshard: bool = flag(False, v.boolean,
        "Resume with another number of micro-batches though that changes the result.", RUN,
        traits=T.ONE_START | T.AGREED)
    log_every: int | None = flag(None, _COUNT,
        "Steps between records. Default: about 1% of the run.", RUN, traits=T.AGREED | T.KEPT)
    norms_by_layer: bool = flag(False, v.boolean,
        "Add each layer's gradient norm and update norm to the records.", RUN,
        traits=T.KEPT)
    eval_every: int | None = flag(None, v.integer(0),
        "Steps between evaluations. 0: at the end only. Default: whole epochs, at most 20 times.",
        RUN, traits=T.AGREED | T.HELD_OUT | T.KEPT)
    eval_batch_size: int | None = flag(None, _ROWS,
        "Examples that a device evaluates at once.", RUN, traits=T.HELD_OUT)
    checkpoint_every: int | None = flag(None, v.integer(0),
        "Steps between checkpoints. 0: at the end only. Default: at evaluations, and every 10 "
        "minutes.", RUN, traits=T.KEPT)
    keep_checkpoints: int = flag(3, _COUNT,
        "How many of the newest checkpoints to keep.", RUN, traits=T.KEPT)
    best_metric: str | None = flag(None, v.text,
        "Also keep the checkpoint that is best by this metric, on validation data if there is "
        "some.", RUN, traits=T.AGREED | T.HELD_OUT | T.KEPT)
    best_mode: str = flag("auto", v.choice("auto", "max", "min"),
        "Which way is better. auto: known for Keras's metrics and the built-in ones.",
        RUN, Condition(lambda c: c.best_metric or c.patience, "--best_metric or --patience"),
        traits=T.AGREED | T.KEPT)
    patience: int | None = flag(None, _COUNT,
        "Stop after this many evaluations with no new best --best_metric (default: loss).", RUN,
        traits=T.AGREED | T.HELD_OUT | T.KEPT)
    target_accuracy: float | None = flag(None, v.number(0, 1, open_low=True),
        "Record when an evaluation first reaches this accuracy.", RUN, traits=T.HELD_OUT | T.KEPT)
    eager: bool = flag(False, v.boolean,
        "Run the same step op by op, so that print, .numpy() and breakpoints work. It is slow.",
        RUN, traits=T.ONE_START | T.AGREED)
    trace_steps: str | None = flag(None, v.step_ranges,
        "Write timelines of these steps: 10, 10-12, 10,500 or all.", RUN, traits=T.AGREED)
    tensorboard: bool = flag(False, v.boolean,
        "Write TensorBoard event files.", RUN, traits=T.KEPT)
    stall_seconds: float = flag(600.0, v.seconds,
        "Print where the run is after this long with no progress.", RUN)
    # fmt: on

    # What the caller passed, the flags that the caller or `config` set, and the model's recipe.
    _given: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    _chosen: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    _recipe: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __init__(self, **flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value is not None}
        resolved, chosen, recipe = layers.resolve(FLAGS, given)
        vars(self).update(resolved, _given=given, _chosen=chosen, _recipe=recipe)
        for name, declared in FLAGS.items():
            if declared.only and not declared.only.holds(self):
                rules.refuse_if_given(self, name, f"it needs {declared.only.words}")
                vars(self)[name] = declared.default
        rules.check(self, FLAGS)

    def replace(self, **changes: Any) -> "Config":
        """Returns a config that is resolved anew, with these keywords over this one's.

        A keyword of None takes back the one that was given, so that the flag again comes from
        the preset, the recipe or the default. Raises `UsageError` as the constructor does.
        """
        return Config(**layers.overlay(FLAGS, self._given, changes))


FLAGS = flags_of(Config)
