"""The step for batches of other shapes than the first, on the same state, with few traces."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.assembly.building import BuiltStep, StepBuilder
from trainer.assembly.runtime import Runtime
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.config import rules
from trainer.data import Examples
from trainer.engine.loop import Loop
from trainer.engine.loss import task_batch
from trainer.input.modes.given import Given
from trainer.input.modes.mode import InputMode, InputPlan
from trainer.input.stored import Storer
from trainer.step_input import Window
from trainer.strategies.alone import Alone

MOST_TRACES = 6  # for exact shapes
Shape = tuple[int | None, ...]


class Signature(NamedTuple):
    kind: str  # the structure, and each array's type and rank
    shapes: tuple[Shape, ...]  # None is a size that is left open

    @classmethod
    def of(cls, examples: Examples, structure: Any = None) -> "Signature":
        kind = repr((structure, examples.map(lambda array: (array.dtype.str, array.ndim))))
        return cls(kind, tuple(array.shape for array in examples.arrays()))

    @property
    def is_exact(self) -> bool:
        return not any(None in shape for shape in self.shapes)

    def served_by(self, traced: Collection["Signature"]) -> "Signature | None":
        if self in traced:
            return self
        return next((e for e in traced if e.kind == self.kind and e._widened(self) == e), None)

    def to_trace(self, traced: Collection["Signature"]) -> "Signature":
        """The first few shapes get a trace each. Later ones leave open the sizes that have varied,
        all but the number of rows."""
        wanted = self
        for other in traced if len(traced) >= MOST_TRACES else ():
            if other.kind == self.kind:
                wanted = wanted._widened(other)
        rows = self.shapes[0][0]
        return wanted._replace(shapes=tuple((rows, *shape[1:]) for shape in wanted.shapes))

    def _widened(self, other: "Signature") -> "Signature":
        shapes = tuple(
            tuple(a if a == b else None for a, b in zip(own, theirs, strict=True))
            for own, theirs in zip(self.shapes, other.shapes, strict=True)
        )
        return self._replace(shapes=shapes)


class Variant(NamedTuple):
    """The step for batches of one signature."""

    built: BuiltStep
    loop: Loop
    inputs: Any
    is_exact: bool  # whether it leaves no size of a batch open
    is_alone: bool  # whether one replica takes the whole batch

    @classmethod
    def of(
        cls,
        builder: StepBuilder,
        whole: Runtime,
        storer: Storer,
        examples: Examples,
        signature: Signature,
        mode: Callable[[InputPlan], InputMode] = Given,
    ) -> "Variant":
        config, strategy, rows = whole.config, whole.strategy, len(examples.arrays()[0])
        # In a fixed order, the number of micro-batches must not depend on the replicas.
        is_short = strategy.ordered and rows < whole.split.micro_batches
        strategy = Alone(strategy) if is_short or rows < strategy.replicas else strategy
        changes: dict[str, Any] = {"batch_size": rows}
        changes["grad_accum"] = 1 if is_short else min(config.grad_accum, rows // strategy.replicas)
        if not signature.is_exact and config.xla == "auto":  # which would compile for each shape
            changes["xla"] = "off"
        own = whole._replace(config=rules.with_values(config, **changes), strategy=strategy)
        sample = examples if config.eager else _open_sample(examples, signature)
        devices = dict(enumerate(strategy.devices, strategy.first_replica))
        source: Any = None  # as the caller gives the rows
        plan = InputPlan(
            source, storer, sample, 0, own.split, devices, 1, config.seed, None, False, 0
        )
        built = builder.build(own, plan, mode(plan))
        assert isinstance(built.loop, Loop)
        is_alone = strategy is not whole.strategy
        return cls(built, built.loop, built.inputs, signature.is_exact, is_alone)

    def specs(self, window: Window) -> Window | None:
        """Those of all its `Given` windows, if they may have other sizes than this one."""
        if self.is_exact:
            return None

        def spec(tensor: Any, like: Any) -> tf.TensorSpec | None:
            return like and tf.TensorSpec([len(tensor), *like.shape[1:]], like.dtype)

        def of_replica(own: Examples | Rows) -> Examples | Rows:
            if isinstance(own, Rows):
                return own._replace(examples=of_replica(own.examples))  # type: ignore[arg-type]
            return tf.nest.map_structure(spec, own, self.inputs.plan.sample)

        return window._replace(replicas=tuple(map(of_replica, window.replicas)))


class OtherShapes:
    """Takes the steps of a run whose batches do not fit its windows."""

    def __init__(self, builder: StepBuilder, runtime: Runtime, storer: Storer) -> None:
        self._builder, self._runtime, self._storer = builder, runtime, storer
        self._variants: dict[Signature, Variant] = {}
        self._firsts: dict[int, Variant] = {}
        self.by_step: Mapping[int, Variant] = {}  # of the latest step, and of each variant's first

    def prepared(self, batch: Rows, step: int) -> Variant:
        """The variant for this batch, compiled, and with the batch in its current window."""
        own, runtime = Signature.of(batch.examples), self._runtime
        signature = own if runtime.config.eager else own.served_by(self._variants)
        if signature not in self._variants:
            self._check(len(batch.ids), step)
            signature = signature or own.to_trace(self._variants)
            self._variants[signature] = Variant.of(
                self._builder, runtime, self._storer, batch.examples, signature
            )
        assert signature
        variant = self._variants[signature]
        window = variant.inputs.current = variant.inputs.of_batch(batch)
        if variant.loop.function is None:
            variant.loop.compile(window, variant.specs(window))
            self._firsts[step] = variant
        self.by_step = self._firsts | {step: variant}
        return variant

    def _check(self, rows: int, step: int) -> None:
        config, strategy = self._runtime.config, self._runtime.strategy
        if rows == config.batch_size:
            return
        if self._builder.has_row_state:
            why = "the task keeps state for each row of a full one"
        elif (
            strategy.is_sharded
            and strategy.workers > 1
            and rows < self._runtime.split.micro_batches
        ):
            why = "under `sharded` each micro-batch of each worker needs a row"
        else:
            return
        raise UsageError(
            f"The batch for step {step} has {rows} rows, and {why}. Batch with "
            "drop_remainder=True, or give --rebatch."
        )


def _open_sample(examples: Examples, signature: Signature) -> Any:
    """The examples as specs, with the signature's shapes."""
    shapes = dict(zip(map(id, examples.arrays()), signature.shapes, strict=True))
    return examples.map(
        lambda array: tf.TensorSpec(shapes[id(array)], task_batch.spec_of(array, 1).dtype)
    )
