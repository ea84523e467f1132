"""A step's model FLOPs, and the most that its cards could do in a second.

As is usual for model FLOPs utilisation (MFU), only the products of matrices and the convolutions of
the forward and backward passes count, and nothing that is computed a second time to save memory.
"""

import collections
import math
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.audit import storage
from trainer.audit.ops import Op
from trainer.audit.program import Program
from trainer.base.device_names import HOST
from trainer.devices import card_specs, cards
from trainer.engine.graph import costs
from trainer.engine.model import recomputation
from trainer.kernels import cudnn_attention, plain_attention

_ATTENTION_PRODUCTS = {cudnn_attention.BACKWARD: 4, cudnn_attention.FORWARD: 2}


class _Uncountable(Exception):
    """Only a run would show an op's work."""


def in_a_step(experiment: Experiment) -> float | None:
    """Of all workers, on average over phases and length buckets. None if a trace cannot tell."""
    if experiment.config.eager:
        return None
    split, buckets = experiment.split, experiment.length_buckets
    sizes = collections.Counter[int]()
    for replica in range(split.replicas):
        sizes.update({each.rows: len(each.numbers) for each in split.micro_batches_of(replica)})
    examples: dict[int | None, int] = {None: 1}
    if buckets:
        examples = {length: len(ids) for length, ids in buckets.buckets}
    total = 0.0
    try:
        for update, _, traces in experiment.updates:
            runs = update.phase.repeats / update.phase.every if update.phase else 1
            for length, count in examples.items():
                functions = traces.by_length[length].by_rows
                total += runs * count * sum(n * _of(functions[rows]) for rows, n in sizes.items())
    except _Uncountable:
        return None
    return total / sum(examples.values())


def peak(experiment: Experiment) -> float | None:
    """Of all workers' cards in the run's precision. None unless every device is a known card."""
    runtime, layout = experiment.runtime, experiment.layout
    kind = experiment.config.precision.removeprefix("mixed_")
    kind = "tf32" if kind == "float32" and runtime.uses_tf32 else kind
    if (store := experiment.strategy.store) and store.mesh.is_on_gpus:
        found = (card_specs.of_product(card.device_kind) for card in store.mesh.devices)
        rates = [spec.peak_flops.get(kind, 0) if spec else 0 for spec in found]
        return sum(rates) if all(rates) else None
    if not all(map(runtime.is_gpu, layout.devices)):
        return None
    specs = {cards.identity(gpu): cards.spec(gpu, layout) for gpu in layout.devices}
    peaks = [spec.peak_flops.get(kind, 0) if spec else 0 for spec in specs.values()]
    return sum(peaks) * experiment.strategy.workers if all(peaks) else None


def _of(function: Any) -> int:
    arguments = len(function.inputs) - len(function.captured_inputs)
    program = Program(function, [HOST] * arguments, HOST, False, {})
    counted = (op for op in program.ops if not _is_repeated(op))
    return 2 * sum(
        n * math.prod(map(storage.turns, op.loops)) for op in counted if (n := _work(op))
    )


def _is_repeated(op: Op) -> bool:
    again = plain_attention.SECOND_PASS in op.name and "gradient_tape" not in op.name
    return again or recomputation.SCOPE in op.name


def _work(op: Op) -> int:
    """In multiply-adds."""
    if op.type != "XlaCallModule" and not costs.is_product(op.type):
        return 0
    inputs, outputs = [t.spec.shape for t in op.inputs[:4]], [op.outputs[0].shape]
    if op.type.startswith("Cudnn"):
        inputs[1:3] = (), ()  # a GRU has no second state
    known = [shape for shape in (*inputs, *outputs) if shape is not None]
    if len(known) <= len(inputs):
        raise _Uncountable
    if op.type != "XlaCallModule":
        return costs.multiply_adds(op.node, known[:-1], known[-1:])
    for scope, products in _ATTENTION_PRODUCTS.items():
        if scope in op.name:
            return products * math.prod(known[0]) * known[1][1]
    raise _Uncountable  # a JaxLayer
