"""All that the audit knows of one experiment's step."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.assembly.experiment import Experiment
from trainer.audit import kernels, placed, predicted
from trainer.audit.ops import Op, Spec
from trainer.audit.program import Program, spec_of
from trainer.audit.variables import Variables
from trainer.base import device_names, scopes
from trainer.step_input import home_of

_PICKING_ROWS = ("ResourceGather", "GatherV2", "StridedSlice")


class PlacedStep:
    """Predicted if the experiment's devices stand for GPUs, and else read from TensorFlow."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, stands_for = experiment, experiment.layout.stands_for
        self.predicted = bool(stands_for)
        self.buckets = {bucket.name: bucket for bucket in experiment.buckets}
        level, home = experiment.xla.level, experiment.strategy.home
        if self.predicted:  # traced and never run, so it may hold ops that only a GPU has
            window, _ = experiment.inputs.window(experiment.step)
            with tf.device(home):
                function = experiment.loop.step_function.get_concrete_function(
                    window._replace(position=None) if experiment.xla.step_in_xla else window,
                    experiment.loop.beat(experiment.step),
                )
        else:
            experiment.compile()
            function = experiment.loop.function

        (window, *count), _ = function.structured_input_signature
        self.towers = [stands_for.get(device, device) for device in experiment.strategy.devices]
        self.rows = [  # the window's tensors, each with its device
            (spec_of(spec), device)
            for device, specs in zip(self.towers, window.replicas, strict=True)
            for spec in tf.nest.flatten(specs)
            if spec is not None
        ]
        counters = sum(each is not None for each in (*count, window.position))
        devices = [
            self.towers[0],
            *(device for _, device in self.rows),
            *[device_names.HOST] * counters,
        ]
        compiled = level == "loop" or (level == "step" and self.predicted)
        self.program = Program(function, devices, home, compiled, stands_for)
        self.window = set(self.program.arguments[1 : 1 + len(self.rows)])
        self.variables = Variables(experiment.network, experiment.state, function, self.program)
        if self.predicted:
            self._keep_text_on_host()
            self.placement = predicted.place(self.program, self.variables)
        else:
            self.placement = placed.read(self.program, experiment.loop.placed)

    def fed(self) -> Iterator[tuple[Spec, str]]:
        """What Python hands to each tower for one step. Text stays on the host."""
        for spec, device in self.rows if self.experiment.inputs.name != "resident" else ():
            if spec.shape and spec.dtype != tf.string:
                yield Spec(spec.dtype, spec.shape[1:]), device

    def moved(self) -> list[Op]:
        devices = self.placement.devices
        return [op for op in self.program.ops if op.computes and devices[op] != op.asked]

    def fell_back(self, op: Op) -> bool:
        """Whether the op is on a CPU for want of a GPU kernel."""
        left_gpu = predicted.is_gpu(op.asked) and not predicted.is_gpu(self.placement.devices[op])
        return left_gpu and not op.compiled_for and not kernels.runs_on(op, "GPU")

    def asks_for_host(self, op: Op) -> bool:
        """Whether the model's own code, as in some Keras layers, sends the op off its GPU."""
        if predicted.is_gpu(self.placement.devices[op]) or predicted.is_gpu(op.asked):
            return False
        network = self.experiment.network
        pinned = (scopes.layer(path) for path in network.layer_pins)
        return (
            all(map(predicted.is_gpu, self.towers))
            and op.origin.phase in ("input", "forward")
            and not (op.origin.variable or self.variables.of(op.handle()) or _picks_text(op))
            and not scopes.bucket_in(op.name)
            and not any(mark in op.name for mark in pinned)
        )

    def _keep_text_on_host(self) -> None:
        """Given a real GPU, the input modes would have asked for that."""
        for op in self.program.ops:
            if _picks_text(op) and predicted.is_gpu(op.asked):
                op.asked = device_names.HOST


class PlacedEvaluation:
    """What the devices of a predicted experiment would run for one batch of an evaluation."""

    def __init__(self, experiment: Experiment, function: Any) -> None:
        home, stands_for = experiment.strategy.devices[0], experiment.layout.stands_for
        own = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
        devices = [home_of(tensor, stands_for.get(home, home)) for tensor in own]
        self.program = Program(function, devices, home, False, stands_for)
        self.batch = self.program.arguments[: len(own)]
        variables = Variables(experiment.network, experiment.state, function, self.program)
        self.placement = predicted.place(self.program, variables)

    @classmethod
    def all_of(cls, experiment: Experiment) -> list["PlacedEvaluation"]:
        """For the largest split, whose batches are the largest; one for each phase with a loss."""
        split = max(experiment.held_out.values(), key=len, default=None)
        with experiment.gathered():
            functions = [] if split is None else experiment.evaluator.functions_for(split)
            return [cls(experiment, function) for function in functions]


def _picks_text(op: Op) -> bool:
    is_text = op.type in _PICKING_ROWS and op.outputs[0].dtype == tf.string
    return is_text and op.origin.phase == "input"
