"""Decides how much of the step XLA compiles."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from trainer.base import blanks, internals
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.engine.graph import partition
from trainer.engine.graph.partition import Partitioned

# TensorFlow's graph optimiser takes about a second for every 2,000 ops, and works on each tower's
# copy of the model anew.
LARGE_GRAPH_OPS = 20_000
_WORDS = {"loop": "the whole loop", "step": "the whole step", "micro_batch": "each micro-batch"}
Key = TypeVar("Key")


@dataclass(frozen=True)
class Plan:
    # The largest part that is one XLA program: loop, step, micro_batch or off.
    level: str
    reason: str = ""
    replica_is_program: bool = False  # with its input, its accumulation and its packing
    update_is_program: bool = False  # one on each device; so is the packing of weights
    gave_up: bool = False  # on a model that XLA cannot compile
    optimized_once: bool = False  # the micro-batch, in place of the whole loop with all its copies
    split_for_speed: bool = False  # though the step could be one program
    eager: bool = False  # nothing is even traced
    on_cpus: bool = False

    @property
    def step_compiles(self) -> bool:
        return self.step_in_xla or self.split_for_speed

    @property
    def step_in_xla(self) -> bool:
        return self.level in ("loop", "step")

    @property
    def update_in_xla(self) -> bool:
        return self.step_in_xla or self.update_is_program

    @property
    def replica_in_xla(self) -> bool:
        return self.step_in_xla or self.replica_is_program


@dataclass(frozen=True)
class Circumstances:
    asked: str  # auto, on, off, or eager
    on_cpus: bool
    one_device: bool  # whether the whole step, with all its variables, is on one
    ordered: bool
    accumulates: bool
    towers: int  # or, in a pipeline, all micro-batches: the copies of one in the step's graph
    why_divided: str  # empty if the micro-batch can run as it was traced
    sparse_update: bool
    update_problem: Callable[[], str]  # why XLA cannot compile the update, if it cannot
    op_types: Collection[str]  # of the micro-batch
    op_count: int
    captures: bool  # whether that reads any variable or table that is not passed to it
    repeats: bool  # whether a phase runs in a loop of its own
    divide: Callable[..., Partitioned]  # `partition.divided`, with the run's cut


def in_words(level: str, reason: str) -> str:
    return _WORDS.get(level, level) + (f" ({reason})" if reason else "")


def program(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)


def choose(
    case: Circumstances, traced: Mapping[Key, Any], retrace: Callable[[Key], Any]
) -> tuple[Plan, dict[Key, Any]]:
    """The plan, and each traced micro-batch in its parts. `retrace` traces one under XLA."""
    if case.asked == "eager":
        return Plan("off", "--eager runs op by op", eager=True), dict(traced)
    plan, functions = _choose(case, traced, retrace)
    return dataclasses.replace(plan, on_cpus=case.on_cpus), functions


def as_one_program(
    case: Circumstances, traced: Mapping[Key, Any], retrace: Callable[[Key], Any]
) -> tuple[Plan, dict[Key, Any]]:
    """As `choose`, for a step that is compiled whole whatever it holds."""
    loops = any(kind.endswith("While") for kind in case.op_types)
    functions = {
        key: case.divide(function)
        if case.why_divided
        else partition.whole(retrace(key) if loops else function)
        for key, function in traced.items()
    }
    level = "loop" if case.on_cpus and not convolves(case.op_types) else "step"
    return Plan(level, on_cpus=case.on_cpus), functions


def _choose(
    case: Circumstances, traced: Mapping[Key, Any], retrace: Callable[[Key], Any]
) -> tuple[Plan, dict[Key, Any]]:
    def uncompiled(plan: Plan) -> tuple[Plan, dict[Key, Any]]:
        is_large = case.towers > 2 and case.towers * case.op_count > LARGE_GRAPH_OPS
        # In a fixed order, the choice must not depend on the towers.
        once = (is_large or case.ordered) and case.on_cpus and not case.captures
        if not once and not case.why_divided:
            return plan, {key: partition.whole(function) for key, function in traced.items()}
        optimize = functools.partial(internals.optimized_for_cpu, as_written=case.ordered)
        parts = {key: case.divide(f, None, optimize if once else None) for key, f in traced.items()}
        return dataclasses.replace(plan, optimized_once=once), parts

    if case.asked == "off":
        return uncompiled(Plan("off", "as asked"))
    slow = case.on_cpus and convolves(case.op_types)
    if slow and case.asked == "auto":
        return uncompiled(Plan("off", "convolutions on a CPU are faster without it"))

    # Programs round differently as they fuse differently. For the same bits everywhere, only the
    # micro-batch is compiled, as it alone is the same under every strategy.
    update = not case.ordered and not case.update_problem()
    compiler = Compiler(strict=case.asked == "on")
    # A loop's gradient gets the fixed sizes that XLA needs only if it is traced under XLA.
    loops = not case.why_divided and any(kind.endswith("While") for kind in case.op_types)
    plain = {key: retrace(key) if loops else function for key, function in traced.items()}
    compiled = {
        key: case.divide(function, compiler) if case.why_divided else compiler.whole(function)
        for key, function in plain.items()
    }
    if compiler.failures and not (case.why_divided and compiler.successes):
        update = update and not case.on_cpus
        reason = "it cannot compile this model" + "; the update is compiled" * update
        return uncompiled(Plan("off", reason, update_is_program=update, gave_up=True))
    plan = _largest_programs(case, slow, update)
    plan = dataclasses.replace(plan, gave_up=bool(compiler.failures))
    if plan.replica_in_xla:  # which compiles the micro-batch as a piece of a larger program
        return plan, {key: partition.whole(function) for key, function in plain.items()}
    return plan, compiled


def _largest_programs(case: Circumstances, slow: bool, update: bool) -> Plan:
    """For a micro-batch that XLA can compile. `update` says whether it can compile that too."""
    each = functools.partial(Plan, "micro_batch", update_is_program=update)
    several = not case.one_device or case.sparse_update or not update  # programs are needed
    if case.why_divided:
        return each(case.why_divided)
    if case.ordered:
        return each("and no more, for --reduce=ordered")
    if slow and (case.accumulates or case.repeats):
        return each("convolutions crawl in its loops on a CPU", split_for_speed=not several)
    if several:  # a sparse gradient's rows would grow from turn to turn of a compiled loop
        return each(replica_is_program=not (case.sparse_update and case.accumulates))
    # XLA's own loop is the fastest on a CPU, except that convolutions crawl inside it.
    return Plan("loop" if case.on_cpus and not slow else "step")


def convolves(op_types: Collection[str]) -> bool:
    return any("Conv" in kind and "Convert" not in kind for kind in op_types)


class Compiler:
    """Gives a concrete function's compiled form, or the function itself if XLA cannot take it."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.successes = self.failures = 0

    def whole(self, function: Any) -> Partitioned:
        return partition.whole(function, self(function))

    def __call__(self, function: Any) -> Any:
        compiled, specs = program(lambda *given: function(*given)), _signature(function)
        zeros = tf.nest.map_structure(lambda spec: spec and _zeros(spec), specs)
        if problem := _looks_up(function) or why_not(compiled, *zeros):
            if self._strict:
                raise UsageError(
                    f"--xla=on: XLA cannot compile this model. Use --xla=auto or off. {problem}"
                )
            self.failures += 1
            return function
        self.successes += 1
        return compiled.get_concrete_function(*specs)


def _looks_up(function: Any) -> str:
    """Asked to compile such a table, TensorFlow would print a stack trace before it declined."""
    found = any(op.type.startswith("LookupTable") for op in function.graph.get_operations())
    return "It has a lookup table, as TextVectorization and StringLookup do." if found else ""


def why_not(compiled: Any, *arguments: Any) -> str:
    """Why XLA cannot compile this function for these arguments; empty if it can."""
    try:
        compiled.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        return str(error).strip().splitlines()[0][:400]
    return ""


def _signature(function: Any) -> Any:
    """With no names, so that tensors of these types find the same trace."""
    specs = function.structured_input_signature[0]
    return tf.nest.map_structure(lambda s: s and tf.TensorSpec(s.shape, s.dtype), specs)


def _zeros(spec: tf.TensorSpec) -> tf.Tensor:
    shape = [1 if size is None else size for size in spec.shape] if spec.shape else []
    with tf.device(HOST if spec.dtype == tf.string else ""):
        if spec.dtype == tf.float32 and not blanks.are_wanted():  # whose values are not read
            return tf.raw_ops.Empty(shape=tf.constant(shape, tf.int32), dtype=spec.dtype)
        return (blanks.zeros if spec.dtype.is_floating else tf.zeros)(shape, spec.dtype)
