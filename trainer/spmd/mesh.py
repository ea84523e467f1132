"""A mesh of JAX's devices: arrays that are split over it, and modules that are compiled for it.

JAX traces nothing. One primitive stands for TensorFlow's whole module, of which only the arguments
and the batch's rows are annotated; XLA's partitioner does the rest. It needs no TensorFlow.
"""

import collections
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib.mlir.dialects import func

from trainer.config.mesh import AXES, DATA, FSDP, SEQUENCE, Axes
from trainer.spmd.stablehlo import Module, Shape

# Logical CPUs share cores, so one may wait long for another. XLA would abort after 40 seconds.
_PATIENT: dict[str, Any] = {
    "xla_cpu_collective_call_warn_stuck_seconds": 3600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
}
_SPLIT_BY_FSDP = re.compile(rf'\{{(?!"{DATA}")("\w+", )*"{FSDP}"(, "\w+")*\}}')


class Mesh:
    def __init__(
        self, devices: Sequence[Any], sizes: Mapping[str, int], is_imagined: bool = False
    ) -> None:
        """The devices of one worker follow each other. Imagined ones can hold and run nothing."""
        self.is_imagined = is_imagined
        self.devices, self.sizes = list(devices), {name: sizes.get(name, 1) for name in AXES}
        self._mesh = jax.sharding.Mesh(np.reshape(devices, [*self.sizes.values()]), AXES)
        self.is_on_gpus = devices[0].platform != "cpu"
        spelled = str(getattr(devices[0], "compute_capability", ""))
        self.capability = tuple(map(int, re.findall(r"\d+", spelled)))  # empty for CPUs

    def __str__(self) -> str:
        return ",".join(f"{name}={n}" for name, n in self.sizes.items() if n > 1) or f"{DATA}=1"

    def names(self, in_cluster: bool = False) -> list[str]:
        """Of the devices, as TensorFlow would spell them."""
        counts, names = collections.Counter[int](), []
        for device in self.devices:
            owner = device.process_index if in_cluster else 0
            worker = f"/job:worker/task:{owner}/device:" if in_cluster else ""
            names.append(f"{worker}{'GPU' if self.is_on_gpus else 'CPU'}:{counts[owner]}")
            counts[owner] += 1
        return names

    def room(self, of_host: int) -> int | None:
        """The bytes that each device may take, where the host has so many free. None if unknown."""
        own = [each for each in self.devices if each.process_index == jax.process_index()]
        if not self.is_on_gpus:
            return of_host // len(own)
        return None if self.is_imagined else own[0].memory_stats()["bytes_limit"]

    def parts(self, names: Sequence[str]) -> int:
        """Into how many these axes of the mesh split an axis of an array."""
        return math.prod(self.sizes[name] for name in names)

    def of_rows(self, shape: Shape, axis: int = 0) -> Axes:
        """How an array is split whose `axis` is the batch's. Uneven rows arrive whole."""
        is_even = len(shape) > axis and shape[axis] % self.parts((DATA, FSDP)) == 0
        return (*[()] * axis, (DATA, FSDP)) if is_even else ()

    def own_rows(self, rows: int) -> range:
        """Those of a batch that this worker's devices are given."""
        if self.is_imagined:
            return range(rows)
        indices = self._sharding(self.of_rows((rows,))).addressable_devices_indices_map((rows,))
        own = [range(rows)[index[0]] for index in indices.values() if index]
        return range(min(each.start for each in own), max(each.stop for each in own))

    def put(self, value: Any, axes: Axes) -> jax.Array:
        """`value` has a shape, and is asked only for the slices that this worker's devices hold."""
        read: dict[Any, np.ndarray] = {}

        def part(index: Any) -> np.ndarray:
            if (key := str(index)) not in read:
                read[key] = value[index]
            # A CPU device would share the memory, and write to it.
            return np.asarray(read[key]) if self.is_on_gpus else np.array(read[key])

        with jax.enable_x64():
            return jax.make_array_from_callback(tuple(value.shape), self._sharding(axes), part)

    def split_anew(self, array: jax.Array, axes: Axes) -> jax.Array:
        """All workers call it together."""
        wanted = self._sharding(axes)
        if array.sharding.is_equivalent_to(wanted, array.ndim):
            return array
        with jax.enable_x64():
            return _mover(wanted, self.is_on_gpus)(array)

    def whole(self, array: jax.Array) -> np.ndarray:
        """All workers call it together, unless each device has all of the array."""
        return np.array(self.split_anew(array, ()).addressable_data(0))

    def compiled(
        self, module: Module, arguments: Sequence[Axes], exact: bool = False
    ) -> jax.stages.Compiled:
        """It takes arrays that are split as `arguments` says, and uses up those that it replaces.

        A result that replaces none is whole on every device.
        """
        given, replaced = list(map(self._sharding, arguments)), module.replaced
        results = [
            jax.core.ShapedArray(each.shape, np.dtype(each.dtype)) for each in module.results
        ]
        step = Primitive("tensorflow")
        step.multiple_results = True
        step.def_abstract_eval(lambda *_: results)
        mlir.register_lowering(step, functools.partial(_lower, module.for_jax(exact, self._rows)))

        def run(*arrays: Any) -> Any:
            return step.bind(*arrays)

        whole = self._sharding(())
        function = jax.jit(
            run,
            in_shardings=given,
            out_shardings=[
                given[replaced[n]] if n in replaced else whole for n in range(len(results))
            ],
            donate_argnums=list(replaced.values()),
            keep_unused=True,
        )
        with jax.enable_x64():
            lowered = function.lower(*(jax.ShapeDtypeStruct(*each) for each in module.arguments))
            return lowered.compile(None if self.is_on_gpus else _PATIENT)

    def run(self, program: jax.stages.Compiled, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """It queues the program, and does not wait for it."""
        with jax.enable_x64():
            return program(*arrays)

    def _sharding(self, axes: Axes) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*(names or None for names in axes)))

    def _rows(self, shape: Shape) -> str:
        """In Shardy's words. The second axis has the positions; an axis is split only evenly."""
        wanted = [(DATA, FSDP), (SEQUENCE,), *[()] * len(shape)]
        axes = (
            ", ".join(f'"{name}"' for name in names if not size % self.parts(names))
            for size, names in zip(shape, wanted, strict=False)
        )
        mesh = ", ".join(f'"{name}"={size}' for name, size in self.sizes.items())
        return f"<mesh<[{mesh}]>, [{', '.join(f'{{{each}}}' for each in axes)}]>"


@functools.cache
def _mover(sharding: NamedSharding, is_on_gpus: bool) -> Any:
    options = None if is_on_gpus else _PATIENT
    return jax.jit(lambda array: array, out_shardings=sharding, compiler_options=options)


def _lower(text: str, context: Any, *arguments: Any) -> Any:
    outer, inner = context.module_context, ir.Module.parse(text)
    main: Any = ir.SymbolTable(inner.operation)["main"]
    results = main.type.results
    name = mlir.merge_mlir_modules(outer.module, "step", inner, outer.symbol_table)
    _put_rows_first(outer.symbol_table["main"])
    return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(arguments)).results


def _put_rows_first(main: Any) -> None:
    """Gives the weights' layouts a lower priority than the rows'.

    `fsdp` splits both. Where the two meet, the partitioner then gathers the weight, and does not
    split the activations by their features.
    """
    for name in ("arg_attrs", "res_attrs"):
        if name in main.attributes:
            text = _SPLIT_BY_FSDP.sub(r"\g<0>p1", str(main.attributes[name]))
            main.attributes[name] = ir.Attribute.parse(text)
