"""The choices that change how fast a run is, and leave what it computes the same."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.base import device_names
from trainer.config import mesh, rules, values
from trainer.config.schema import Config
from trainer.devices import threads

Changes = dict[str, Any]  # flags by name; None drops one
_PACK_BYTES = (0, 1, 1 << 20, 1 << 30)  # the default buckets, none, small tensors, and all in one
_MOST_STAGES = 4
_ON_A_MESH = "mesh", "input", "remat"  # the choices that `spmd` has


@dataclass(frozen=True)
class Setting:
    """A value for each flag that may be tuned."""

    towers: int
    grad_accum: int
    devices: tuple[str, ...]
    pipeline: int
    pipeline_cuts: tuple[str, ...]
    strategy: str
    variable_device: str | None
    reduce: str
    pack_bytes: int
    input: str
    xla: str
    intra_op_threads: int | None
    inter_op_threads: int | None
    remat: tuple[str, ...]
    mesh: str = ""

    @classmethod
    def of(cls, config: Config) -> "Setting":
        own = {field.name: getattr(config, field.name) for field in dataclasses.fields(cls)}
        own |= {"towers": rules.towers(config), "mesh": values.spell(config.mesh)}
        return cls(**own)

    @property
    def threads(self) -> tuple[int | None, int | None]:
        return self.intra_op_threads, self.inter_op_threads

    @property
    def layout(self) -> tuple[object, ...]:
        """What decides the logical devices."""
        return self.towers, self.pipeline, self.devices, self.strategy == "mirrored"

    def changes_from(self, other: "Setting") -> Changes:
        return {name: value for name, value in vars(self).items() if value != getattr(other, name)}

    def in_words(self, original: "Setting") -> str:
        return (
            " ".join(
                f"(no --{name})" if value is None else f"--{name}={values.spell(value)}"
                for name, value in self.changes_from(original).items()
            )
            or "(as given)"
        )


@dataclass(frozen=True)
class RunFacts:
    """What only the machine, the data and the built step can say of the run as it was given."""

    cores: int
    gpus: int  # 0 if the run is on CPUs
    input: str  # the mode that it has
    is_generated: bool
    is_compiled: bool
    reads_in_place: bool  # which --xla=on changes, though `auto` compiles too
    is_pipeline: bool = False  # of tf.data, whose order depends on the input mode
    memory_share: float = 0.0  # of the fullest device
    mesh_devices: int = 0  # under `spmd`


class Space:
    """A setting's neighbours differ from it in one choice."""

    def __init__(self, config: Config, facts: RunFacts, only: Collection[str] = ()) -> None:
        self.original, self._config, self._facts = Setting.of(config), config, facts
        self._ordered = config.reduce == "ordered"
        self._tunes_threads = not self._ordered and (not only or "threads" in only)
        possible = _ON_A_MESH if facts.mesh_devices else CHOICES
        self._choices = [CHOICES[name] for name in possible if not only or name in only]

    def neighbours(self, setting: Setting) -> list[Setting]:
        changed = (
            dataclasses.replace(setting, **changes)
            for choice in self._choices
            for changes in choice(self, setting)
        )
        tidied = dict.fromkeys(
            self._without_default_threads(self._tidied(each)) for each in changed
        )
        return [each for each in tidied if each != setting and self._has_devices(each)]

    def everything(self) -> list[Setting]:
        found = [self.original]
        for setting in found:
            found += [each for each in self.neighbours(setting) if each not in found]
        return found

    def _tidied(self, setting: Setting) -> Setting:
        """Without what has no effect in it, so that no program is timed under two names."""
        if setting.towers > 1 or setting == self.original:
            return setting
        changes: Changes = {"strategy": "towers", "pack_bytes": 0, "reduce": self._plain_reduce}
        if setting.variable_device == "balanced":
            changes["variable_device"] = None
        if self.original.towers == 1:
            changes |= {"strategy": self.original.strategy, "reduce": self.original.reduce}
        return dataclasses.replace(setting, **changes)

    def _without_default_threads(self, setting: Setting) -> Setting:
        is_left = self._facts.gpus or self._ordered or setting.inter_op_threads
        default = threads.by_default(0 if is_left else setting.towers, self._facts.cores)
        if setting.intra_op_threads != default or self.original.intra_op_threads == default:
            return setting
        return dataclasses.replace(setting, intra_op_threads=None)

    @property
    def _plain_reduce(self) -> str:
        return "ordered" if self._ordered else "auto"

    @property
    def _pool(self) -> tuple[str, ...]:
        """The devices that may be used. More logical CPUs than cores only take turns."""
        if self.original.devices:
            return tuple(dict.fromkeys(self.original.devices))
        if self._facts.gpus:
            return tuple(f"GPU:{index}" for index in range(self._facts.gpus))
        own = self.original.towers * self.original.pipeline
        return tuple(f"CPU:{index}" for index in range(max(min(self._facts.cores, 8), own)))

    def _shape(self, towers: int, stages: int) -> Iterator[Changes]:
        """So many towers of so many stages, with the original's number of micro-batches."""
        first = self.original
        is_first = (towers, stages) == (first.towers, first.pipeline)
        accumulated, rest = divmod(first.towers * first.grad_accum, towers)
        if is_first or (not rest and towers * stages <= len(self._pool)):
            named = self._pool[: towers * stages] if first.devices else ()
            yield {
                "towers": towers,
                "grad_accum": accumulated,
                "pipeline": stages,
                "devices": first.devices if is_first else named,
                "pipeline_cuts": first.pipeline_cuts if stages == first.pipeline else (),
            }

    def _tower_counts(self) -> Collection[int]:
        if self._config.resident_split or self._config.reduce_dtype:  # which depend on the replicas
            return [self.original.towers]
        return range(max(len(self._pool), self.original.towers), 0, -1)

    def _towers(self, setting: Setting) -> Iterator[Changes]:
        for towers in self._tower_counts():
            if towers != setting.towers:
                yield from self._with_threads(self._shape(towers, setting.pipeline))

    def _with_threads(self, shapes: Iterable[Changes]) -> Iterator[Changes]:
        """Also with an equal share of the cores each, without which logical CPUs may only lose."""
        for shape in shapes:
            if self._tunes_threads and not self._facts.gpus:
                yield shape | self._threads_each(shape["towers"] * shape["pipeline"])
            yield shape

    def _threads_each(self, sharers: int) -> Changes:
        return {"intra_op_threads": max(self._facts.cores // sharers, 1)}

    def _pipeline(self, setting: Setting) -> Iterator[Changes]:
        if self._ordered or self._config.place:
            return
        for stages in dict.fromkeys([1, 2, _MOST_STAGES, self.original.pipeline]):
            shapes = (s for towers in self._tower_counts() for s in self._shape(towers, stages))
            # With fewer micro-batches than stages, no stages overlap.
            useful = (s for s in shapes if s["grad_accum"] >= stages or stages == 1)
            if stages != setting.pipeline and (widest := next(useful, None)):
                yield from self._with_threads([widest])

    def _strategy(self, setting: Setting) -> Iterator[Changes]:
        if setting.towers == 1 or self._config.reduce_dtype:
            return
        names = ["towers", "replicated"] + ["mirrored"] * self._has_own_devices(setting)
        names += ["sharded"] * (not self._ordered and not self._config.place)
        bare = {"variable_device": None, "reduce": self._plain_reduce, "pack_bytes": 0}
        yield from (bare | {"strategy": name} for name in names if name != setting.strategy)

    def _variables(self, setting: Setting) -> Iterator[Changes]:
        if setting.strategy == "towers":
            places = [None, "balanced", *[device_names.HOST] * bool(self._facts.gpus)]
            yield from ({"variable_device": place} for place in places)

    def _reduce(self, setting: Setting) -> Iterator[Changes]:
        if self._ordered or self._config.reduce_dtype:  # half-precision sums round by their order
            return
        has_nccl = bool(self._facts.gpus) and self._has_own_devices(setting)  # which `auto` takes
        others = {
            "replicated": ["ring"] + ["add_n"] * has_nccl,
            "mirrored": ["add_n", "hierarchical"] * has_nccl,
        }
        if setting.strategy in others:
            yield from ({"reduce": name} for name in ["auto", *others[setting.strategy]])

    def _buckets(self, setting: Setting) -> Iterator[Changes]:
        if setting.strategy == "replicated" and not self._config.reduce_dtype:
            yield from ({"pack_bytes": size} for size in _PACK_BYTES)

    def _input(self, setting: Setting) -> Iterator[Changes]:
        if self._config.resident_split or self._facts.is_generated or self._facts.is_pipeline:
            return
        for mode in ("resident", "stream", "feed"):
            yield {"input": self.original.input if mode == self._facts.input else mode}

    def _xla(self, setting: Setting) -> Iterator[Changes]:
        facts, own = self._facts, self.original.xla
        if not self._ordered:
            others = ["off"] * facts.is_compiled
            others += ["on"] * (not facts.is_compiled or facts.reads_in_place)
            yield from ({"xla": name} for name in [own, *others])

    def _threads(self, setting: Setting) -> Iterator[Changes]:
        if self._ordered:
            return
        cores, busy = self._facts.cores, setting.towers * setting.pipeline
        yield from map(self._threads_each, (busy, 2, 1))
        for count in (min(busy, cores), 1, cores):
            yield {"inter_op_threads": None if count == cores else count}

    def _remat(self, setting: Setting) -> Iterator[Changes]:
        if not self._ordered:
            yield from ({"remat": patterns} for patterns in [(), self.original.remat or ("*",)])

    def _mesh(self, setting: Setting) -> Iterator[Changes]:
        """The same devices, of which each prime factor may move from its axis to any other."""
        sizes = dict(mesh.shape(setting.mesh) or {mesh.DATA: self._facts.mesh_devices})
        for source, target in itertools.permutations(mesh.AXES, 2):
            count = sizes.get(source, 1)
            if factor := next((n for n in range(2, count + 1) if not count % n), 0):
                moved = sizes | {source: count // factor, target: sizes.get(target, 1) * factor}
                yield {"mesh": values.spell(mesh.shape({k: n for k, n in moved.items() if n > 1}))}

    def _has_devices(self, setting: Setting) -> bool:
        """Mirrored replicas and NCCL share no device, unless the original has split its cards."""
        first = self.original
        if setting.strategy != "mirrored" and setting.reduce not in ("nccl", "hierarchical"):
            return True
        return self._has_own_devices(setting) or (
            setting.strategy == "mirrored" and setting.layout == first.layout
        )

    def _has_own_devices(self, setting: Setting) -> bool:
        needed = setting.towers * setting.pipeline
        return needed <= (len(set(setting.devices)) if setting.devices else len(self._pool))


# In the order in which they are tried, those that usually matter most first.
CHOICES: dict[str, Callable[[Space, Setting], Iterator[Changes]]] = {
    "mesh": Space._mesh,
    "towers": Space._towers,
    "threads": Space._threads,
    "xla": Space._xla,
    "strategy": Space._strategy,
    "input": Space._input,
    "variables": Space._variables,
    "reduce": Space._reduce,
    "buckets": Space._buckets,
    "pipeline": Space._pipeline,
    "remat": Space._remat,
}
