"""Lists what an optimised program launches, with the layer and the cost of each kernel."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trainer.audit.compiler.toolchain import Optimized
from trainer.base import scopes, xla_internals
from trainer.timeline import programs

_FREE = """parameter constant tuple get-tuple-element bitcast after-all opt-barrier add-dependency
    partition-id replica-id async-update async-done copy-done"""
_LAUNCH_NOTHING = frozenset(_FREE.split())
RUN_OTHERS = ("while", "call", "conditional", "async-start")
_ATTENTION = "__cudnn$fmha"


class Kernel(NamedTuple):
    layer: str | None
    phase: str | None
    op: str  # the type of the TensorFlow op that it mostly is, or of XLA's own
    launches: int  # in one run of the program
    flops: int  # of products of matrices and of convolutions, in all those launches
    bytes: int  # read and written, with no cache
    dtype: str  # of its largest operand


def of(program: Optimized) -> list[Kernel]:
    """A loop counts by its turns if XLA knows them, and else once. Every branch counts."""
    module = program.module
    bodies = {computation.id: computation.instructions for computation in module.computations}
    names = programs.instructions_of(module)

    def within(computation: int, times: int) -> Iterator[Kernel]:
        by_id = {each.id: each for each in bodies[computation]}
        for each in bodies[computation]:
            if each.opcode in RUN_OTHERS:
                for called in each.called_computation_ids:
                    yield from within(called, times * turns(each, module))
            elif each.opcode not in _LAUNCH_NOTHING:
                operands = [by_id[number].shape for number in each.operand_ids]
                flops, size = _cost(each, operands, bodies, program.costs)
                origin, largest = scopes.origin(names[each.name].op), [*operands, each.shape]
                dtype = xla_internals.type_name(max(largest, key=xla_internals.bytes_of))
                kind = names[each.name].type
                yield Kernel(
                    origin.layer, origin.phase, kind, times, times * flops, times * size, dtype
                )

    return list(within(module.entry_computation_id, 1))


def _cost(
    instruction: Any,
    operands: list[Any],
    bodies: Mapping[int, Any],
    costs: Mapping[str, tuple[float, float]],
) -> tuple[int, int]:
    flops, size = costs[instruction.name]
    if size < 0:  # XLA does not look into a library's kernel
        size = sum(map(xla_internals.bytes_of, [*operands, instruction.shape]))
    if instruction.custom_call_target.startswith(_ATTENTION):
        # Two products, and four for the gradient. As is usual, a causal mask saves nothing.
        products = 4 if instruction.custom_call_target.endswith("Backward") else 2
        flops = 2 * products * math.prod(operands[0].dimensions) * operands[1].dimensions[1]
    if instruction.custom_call_target:
        return int(max(flops, 0)), int(size)
    # XLA's own count for a fusion has its elementwise ops too, as often as its tiles repeat them.
    inside = [part for number in instruction.called_computation_ids for part in bodies[number]]
    shapes = {each.id: each.shape for each in inside}
    shapes |= dict(zip(instruction.operand_ids, operands, strict=True))
    dots = (each for each in (instruction, *inside) if each.opcode == "dot")
    return sum(_flops_of_dot(each, shapes[each.operand_ids[0]]) for each in dots), int(size)


def _flops_of_dot(dot: Any, left: Any) -> int:
    summed = (
        left.dimensions[axis] for axis in dot.dot_dimension_numbers.lhs_contracting_dimensions
    )
    return 2 * math.prod(dot.shape.dimensions) * math.prod(summed)


def turns(instruction: Any, module: Any) -> int:
    if instruction.opcode != "while":
        return 1
    known = json.loads(xla_internals.backend_config(instruction, module) or "{}")
    return int(known.get("known_trip_count", {}).get("n", 1))
