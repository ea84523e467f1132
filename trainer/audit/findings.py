"""What is wrong with a placed step. Each finding has a cost, to rank it by, and a remedy."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.audit import kernels
from trainer.audit.ops import ARGUMENT, CALLBACKS, Op, Tensor
from trainer.audit.predicted import held_on, is_gpu
from trainer.audit.retracing import Retraced
from trainer.audit.step import PlacedStep
from trainer.audit.traffic import Transfer
from trainer.base import device_names, scopes
from trainer.base.console import plural, size

LARGE_INT32 = 64_000  # bytes; shapes and a batch's labels are far smaller
LARGE_CONSTANT = 1_000_000
SMALLEST_DATA_SET = 16_000
_OF_THE_MODEL = ("input", "forward", "backward")


class Finding(NamedTuple):
    kind: str
    layer: str | None
    message: str
    remedy: str
    cost_bytes: int


def find(
    step: PlacedStep, transfers: Sequence[Transfer], retraced: Iterable[Retraced]
) -> list[Finding]:
    """The costliest first."""
    found = [*_no_kernel(step, transfers), *_callbacks(step)]
    found += _on_host(step, transfers, {finding.layer for finding in found})
    found += _not_compiled(step, {finding.layer for finding in found})
    found += [*_float64(step), *_host_int32(step), *_copied_data(step, transfers)]
    found += [*_large_constants(step), *map(_retracing, retraced)]
    return sorted(found, key=lambda finding: -finding.cost_bytes)


def _by_layer(step: PlacedStep, test: Callable[[Op], bool]) -> dict[str | None, list[Op]]:
    groups = collections.defaultdict(list)
    for op in step.program.ops:
        if op.computes and test(op):
            groups[op.origin.layer].append(op)
    return groups


def _written(ops: Iterable[Op], dtype: tf.DType | None = None) -> int:
    return sum(spec.bytes for op in ops for spec in op.outputs if dtype in (None, spec.dtype))


def _where(op: Op) -> str:
    """A finding with a layer needs no more. One without is in the task's own code."""
    return "" if op.origin.layer else f" (at {op.label})"


def _listed(ops: Iterable[Op]) -> str:
    types = list(dict.fromkeys(op.type for op in ops))
    return ", ".join(types[:3]) + (" and others" if types[3:] else "")


def _crossing(ops: Iterable[Op], transfers: Sequence[Transfer]) -> int:
    """The bytes a step that go to these ops from other devices, or from them to others."""
    members = set(ops)
    return sum(t.spec.bytes for t in transfers if t.each_step and members.intersection(t.ends))


def _no_kernel(step: PlacedStep, transfers: Sequence[Transfer]) -> Iterator[Finding]:
    def lacks(op: Op) -> bool:
        return step.fell_back(op) or (step.asks_for_host(op) and not kernels.runs_on(op, "GPU"))

    for layer, ops in _by_layer(step, lambda op: op.type not in CALLBACKS and lacks(op)).items():
        first, cost = ops[0], _crossing(ops, transfers)
        lacking = "; ".join(list(dict.fromkeys(kernels.lacking(op, "GPU") for op in ops))[:3])
        outcome = f"It runs on the CPU, and {size(cost)} cross for it each step."
        handles = [handle for op in ops if (handle := op.handle())]
        if any(is_gpu(step.placement.devices[handle]) for handle in handles):
            outcome = "Its variable is on the GPU and cannot follow it, so the run fails."
        elif not step.experiment.config.soft_placement and any(map(step.fell_back, ops)):
            outcome = "With soft placement off, the run fails."

        remedy = "Use an op that has one"
        if any(tensor.spec.dtype == tf.string for op in ops for tensor in op.inputs):
            remedy = "Turn text into numbers once, in the task's `encode`"
        elif others := kernels.other_types(first, "GPU"):
            remedy = f"Cast its input to {' or '.join(others[:2])}"
        pin = f", or accept it with --place={layer}=CPU:0" if layer else ""
        message = f"{lacking}{_where(first)}. {outcome}"
        yield Finding("no_kernel", layer, message, f"{remedy}{pin}.", cost)


def _on_host(
    step: PlacedStep, transfers: Sequence[Transfer], explained: set[str | None]
) -> Iterator[Finding]:
    for layer, ops in _by_layer(step, step.asks_for_host).items():
        if layer not in explained:
            cost = _crossing(ops, transfers)
            yield Finding(
                "on_host",
                layer,
                f"A `tf.device` in the model puts {_listed(ops)} on the CPU{_where(ops[0])}, and "
                f"{size(cost)} cross for it each step.",
                "Remove it, or do this work once, in the task's `encode`"
                + (f", or accept it with --place={layer}=CPU:0." if layer else "."),
                cost,
            )


def _callbacks(step: PlacedStep) -> Iterator[Finding]:
    for layer, ops in _by_layer(step, lambda op: op.type in CALLBACKS).items():
        yield Finding(
            "python_callback",
            layer,
            f"The step calls Python {plural(len(ops), 'time')}{_where(ops[0])}. Each call waits "
            "for the interpreter's lock and for the host, and XLA cannot compile around it.",
            "Write it in TensorFlow or Keras ops, or move it to the task's `encode` or to a "
            "generator.",
            _written(ops) + sum(tensor.spec.bytes for op in ops for tensor in op.inputs),
        )


def _not_compiled(step: PlacedStep, explained: set[str | None]) -> Iterator[Finding]:
    """`explained` has the layers whose findings already say why XLA fails."""
    kind = device_names.kind(step.towers[0])
    gave_up = step.experiment.xla.gave_up

    def stops_xla(op: Op) -> bool:
        if gave_up:  # cuDNN's recurrent layers are meant to run outside XLA
            doubtful = op.origin.phase in _OF_THE_MODEL and not op.type.startswith("Cudnn")
        else:  # on real devices, running a compiled op is the proof
            doubtful = step.predicted and op.compiled_for is not None
        return doubtful and not kernels.compiles_for(op, kind)

    groups = _by_layer(step, stops_xla)
    outcome = "so the step runs op by op" if gave_up else "so the run fails at its first step"
    remedy = "Use ops that XLA compiles, or accept it with --xla=off."
    for layer, ops in groups.items():
        if layer not in explained:
            message = f"XLA cannot compile {_listed(ops)} for a {kind}{_where(ops[0])}, {outcome}."
            yield Finding("not_compiled", layer, message, remedy, _written(ops))


def _float64(step: PlacedStep) -> Iterator[Finding]:
    def is_wide(op: Op) -> bool:
        # Keras casts outside a layer's scope, and the step's own sums are in later phases.
        in_model = op.origin.phase in _OF_THE_MODEL and op.type not in ("Cast", "ReadVariableOp")
        in_model = in_model and not scopes.bucket_in(op.name) and not op.origin.variable
        return in_model and any(s.dtype == tf.float64 and s.bytes != 8 for s in op.outputs)

    def is_ours(op: Op) -> bool:  # a synchronised batch norm's moments, or a sum of their gradients
        is_sum = op.type == "AddN" and any(is_ours(tensor.source().op) for tensor in op.inputs)
        return is_sum or scopes.GLOBAL_MOMENTS in op.name

    groups = _by_layer(step, lambda op: is_wide(op) and not is_ours(op))
    costs = {layer: _written(ops, tf.float64) for layer, ops in groups.items()}
    price = "It takes twice the memory of float32, and most GPUs are many times slower at it."
    if groups and step.experiment.config.precision == "float64":
        layer = max(costs, key=lambda layer: (layer is not None, costs[layer]))
        yield Finding(
            "float64",
            layer,
            f"The whole model computes in float64, this layer most. {price}",
            "Use --precision=float32, unless you are checking numerics.",
            sum(costs.values()),
        )
        return
    for layer, ops in groups.items():
        yield Finding(
            "float64",
            layer,
            f"{size(costs[layer])} a step are computed in float64, by {_listed(ops)}"
            f"{_where(ops[0])}. {price}",
            "Drop the layer's dtype, and cast NumPy values, which are float64, to float32.",
            costs[layer],
        )


def _host_int32(step: PlacedStep) -> Iterator[Finding]:
    devices = step.placement.devices

    def held(op: Op) -> int:
        return sum(
            spec.bytes
            for port, spec in enumerate(op.outputs)
            if spec.dtype == tf.int32
            and spec.bytes >= LARGE_INT32
            and is_gpu(devices[op])
            and not is_gpu(held_on(Tensor(op, port), devices))
        )

    remedy = "Use int64, which a GPU keeps in its own memory."
    for layer, ops in _by_layer(step, lambda op: held(op) > 0).items():
        cost = sum(map(held, ops))
        message = (
            f"The GPU's int32 kernels of {_listed(ops)}{_where(ops[0])} work in host memory: "
            f"{size(cost)} a step."
        )
        yield Finding("host_int32", layer, message, remedy, cost)
    for handle, variable in step.variables.by_handle.items():
        spec = variable.spec
        wanted_on_gpu = is_gpu(handle.asked) or (is_gpu(step.towers[0]) and not step.predicted)
        pinned = variable.name in step.experiment.network.variable_pins
        large = spec.dtype == tf.int32 and spec.bytes >= LARGE_INT32
        if large and wanted_on_gpu and not pinned and not is_gpu(devices[handle]):
            message = f"{variable.name} is {spec}, and a GPU cannot hold an int32 variable."
            yield Finding("host_int32", variable.layer, message, remedy, spec.bytes)


def _copied_data(step: PlacedStep, transfers: Sequence[Transfer]) -> Iterator[Finding]:
    examples, batch = step.experiment.data.examples or 0, step.experiment.config.batch_size
    copies = collections.defaultdict(list)
    for transfer in transfers:
        spec, loose = transfer.spec, transfer.kind == "other"
        has_all_rows = examples > batch and (spec.shape or (0,))[0] == examples
        is_data = has_all_rows and spec.bytes >= SMALLEST_DATA_SET
        is_data = is_data and transfer.kind not in ("weights", "gradients")
        stored = bool(transfer.ends) and transfer.ends[0].type in (ARGUMENT, "ReadVariableOp")
        if transfer.each_step and (is_data or (loose and stored and spec.bytes >= LARGE_CONSTANT)):
            copies[transfer.layer, transfer.source, spec].append(transfer)
    for (layer, source, spec), group in copies.items():
        yield Finding(
            "copied_each_step",
            layer,
            f"All of a {spec} tensor ({size(spec.bytes)}) is copied from {source} to "
            f"{', '.join(dict.fromkeys(t.destination for t in group))} every step.",
            "Make it an input of the data set, so that a step reads only its batch's rows"
            + (f", or keep the layer beside it with --place={layer}={source}." if layer else "."),
            spec.bytes * len(group),
        )
    fed = sum(spec.bytes for spec, device in step.fed() if is_gpu(device))
    if 0 < examples <= batch and fed >= SMALLEST_DATA_SET:
        message = f"A batch is the whole data set, and its {size(fed)} are uploaded every step."
        yield Finding("copied_each_step", None, message, "Use --input=resident.", fed)


def _large_constants(step: PlacedStep) -> Iterator[Finding]:
    found = collections.defaultdict(list)
    for op in step.program.traced:
        # A constant of one repeated value is stored as that value.
        large = op.type == "Const" and op.outputs[0].bytes >= LARGE_CONSTANT
        if large and op.node.attr["value"].tensor.tensor_content:
            found[op.origin.layer, op.outputs[0]].append(op)
    for (layer, spec), ops in found.items():
        yield Finding(
            "large_constant",
            layer,
            f"A {spec} array ({size(spec.bytes)}) is a constant of the graph{_where(ops[0])}. "
            "Each trace and each tower holds a copy, and past 2 GB the graph cannot be built.",
            "Keep it in a weight: `add_weight(..., trainable=False)`. Data belongs in --dataset.",
            spec.bytes * len(ops),
        )


def _retracing(retraced: Retraced) -> Finding:
    when = "while steps ran" if retraced.while_training else "for tensors of the same types"
    return Finding(
        "retracing",
        retraced.layer,
        f"The tf.function `{retraced.function}` was traced {retraced.traces} times {when}.",
        "Pass it tensors in place of Python numbers, and give it an `input_signature` if their "
        "shapes vary.",
        0,
    )
