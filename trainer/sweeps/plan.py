"""Turns a search space into runs, and checks them all before any starts."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.base.console import plural
from trainer.base.errors import UsageError, suggest
from trainer.config import flagfile, rules, values
from trainer.config.flag import Trait, parse_all
from trainer.config.schema import FLAGS, Config
from trainer.sweeps import space
from trainer.sweeps.space import Axis, Point

# A sweep takes --config too, and hands what it holds to every run.
RUN_FLAGS = tuple(
    name for name, flag in FLAGS.items() if Trait.ONE_START not in flag.traits or name == "config"
)
_KEYWORD_FLAGS = [name for name in RUN_FLAGS if FLAGS[name].parse is values.keywords]


@dataclass(frozen=True)
class Setting:
    """A point of the space that can run."""

    name: str  # what the names of its runs start with
    point: Point
    flags: dict[str, str]  # the command line of its runs, less the seed, the preset and the folder
    config: Config


@dataclass(frozen=True)
class Plan:
    preset: dict[str, str]  # the flags of a run that --config held
    settings: list[Setting]
    seeds: tuple[int, ...]
    notes: list[str]

    def runs(self) -> list[tuple[str, Setting, int]]:
        """Seed by seed: half a sweep covers every point, and a machine's drift favours none."""
        return [(f"{s.name}-seed{seed}", s, seed) for seed in self.seeds for s in self.settings]


def seeds(value: Any) -> int | tuple[int, ...]:
    """Parses --seeds. One number is a count; two or more are the seeds themselves."""
    if "," not in str(value):
        return values.integer(1, 1000)(value)
    listed = values.listed(FLAGS["seed"].parse)(value)
    if len(set(listed)) < len(listed):
        raise ValueError("it names a seed twice.")
    return listed


def free_axes(
    axes: Sequence[Axis], fixed: Mapping[str, Any], of_preset: bool
) -> tuple[list[Axis], list[str]]:
    """The axes that stay, and a note for each of a preset's that the command line has fixed."""
    taken = {*fixed, *(f"{name}.{key}" for name in _KEYWORD_FLAGS for key in fixed.get(name, ()))}
    kept, notes = [], []
    for axis in axes:
        for name in sorted(axis.names()):
            _check_name(name)
        if of_preset and axis.name in taken:
            notes.append(f"The preset varies {axis.name}, and the command line fixes it.")
        elif both := axis.names() & taken:
            raise UsageError(f"{min(both)} is both given as a flag and set by --vary. Drop one.")
        else:
            kept.append(axis)
    return kept, notes


def make(
    points: Sequence[Point],
    fixed: Mapping[str, Any],
    preset: Mapping[str, Any],
    wanted_seeds: int | tuple[int, ...],
    check: Callable[[Config], None],
    skip_invalid: bool,
) -> Plan:
    """`check` refuses a config that this machine cannot run."""
    if isinstance(wanted_seeds, tuple) and "seed" in fixed:
        raise UsageError("--seeds lists the seeds, so --seed would have no effect. Drop one.")
    if preset and any("config" in point for point in points):
        raise UsageError("--vary sets config, and a run takes one preset. Drop --config.")
    settings, refused = [], []
    with tempfile.TemporaryDirectory() as folder:
        # As a file, the preset keeps the meaning that it has for `train`.
        base = Path(folder, "base.cfg")
        base.write_text(as_flagfile(spelled(preset)), encoding="utf-8")
        for number, point in enumerate(points, 1):
            flags = _flags_at(point, fixed)
            try:
                config = Config(**({"config": str(base)} if preset else {}) | flags)
                check(config)
            except UsageError as error:
                refused.append((point, error))
                continue
            flags.pop("seed", None)
            name = _name(f"{number:0{len(str(len(points)))}}", point, flags)
            settings.append(Setting(name, point, spelled(flags), config))
    if refused and not (skip_invalid and settings):
        raise UsageError(_refusal(refused, len(points)))
    _refuse_twins(settings)
    if isinstance(wanted_seeds, int):
        first = settings[0].config.seed
        wanted_seeds = tuple(range(first, first + wanted_seeds))
    notes = [f"Left out {space.label(point)}: {reason}" for point, reason in refused]
    return Plan(spelled(preset), settings, wanted_seeds, notes + _idle_flags(preset, settings))


def spelled(flags: Mapping[str, Any]) -> dict[str, str]:
    return {name: values.spell(value) for name, value in flags.items()}


def as_flagfile(flags: Mapping[str, str]) -> str:
    return "".join(f"--{name}={value}\n" for name, value in flags.items())


def _check_name(name: str) -> None:
    flag, dot, _ = name.partition(".")
    if flag == "seed":
        raise UsageError("--vary cannot set seed. Use --seeds=3 for three, or --seeds=4,7,9.")
    if flag in FLAGS and flag not in RUN_FLAGS:
        raise UsageError(f"--vary cannot set {flag}, which is for one start of one run. Drop it.")
    if flag not in FLAGS:
        raise UsageError(f"--vary: there is no flag {flag}. {suggest(flag, RUN_FLAGS, most=0)}")
    if dot and flag not in _KEYWORD_FLAGS:
        raise UsageError(f"--vary: {flag} has no keys. Only {' and '.join(_KEYWORD_FLAGS)} do.")


def _flags_at(point: Point, fixed: Mapping[str, Any]) -> dict[str, Any]:
    flags = dict(fixed)
    for name, text in sorted(point.items()):  # model_args comes before model_args.KEY
        if text == space.DEFAULT:
            continue
        flag, _, key = name.partition(".")
        value: Any = text[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text) else text
        if key:
            value = {key: values.literal(text)}
        value = parse_all(FLAGS, {flag: value}, "--vary: ")[flag]
        flags[flag] = {**flags.get(flag, {}), **value} if flag in _KEYWORD_FLAGS else value
    return flags


def _name(number: str, point: Point, flags: Mapping[str, Any]) -> str:
    """From the parsed values, so that 1e-1 and 0.1 name the same folder."""
    words = [number]
    for name, text in point.items():
        flag, _, key = name.partition(".")
        if text != space.DEFAULT:
            text = values.spell(flags[flag][key] if key else flags[flag])
        words.append(re.sub(r"[^A-Za-z0-9.-]+", "_", text)[-24:].strip("_"))
    return "-".join(words)[:80]


def _refusal(refused: Sequence[tuple[Point, UsageError]], total: int) -> str:
    reasons: dict[str, list[Point]] = {}
    for point, error in refused:
        reasons.setdefault(str(error), []).append(point)
    if len(refused) == total and len(reasons) == 1:
        return str(refused[0][1])
    lines = [f"{len(refused)} of {plural(total, 'point')} cannot run, so none was started:"]
    for reason, (first, *others) in list(reasons.items())[:5]:
        more = f", and {len(others)} more" if others else ""
        lines.append(f"  {space.label(first)}{more}: {reason}")
    if len(refused) < total:
        lines.append("Pass --skip_invalid to run the others.")
        if any(isinstance(error, rules.Unsuited) for _, error in refused):
            lines[-1] += (
                " Or tie a flag to the value that it suits, as in "
                '--vary="strategy=towers|replicated&reduce=ring".'
            )
    return "\n".join(lines)


def _refuse_twins(settings: Sequence[Setting]) -> None:
    seen: dict[str, Setting] = {}
    for setting in settings:
        first = seen.setdefault(flagfile.text(setting.config), setting)
        if first is not setting:
            raise UsageError(
                f"--vary: {space.label(first.point)} and {space.label(setting.point)} are the "
                "same run. Drop one; --seeds repeats a run."
            )


def _idle_flags(preset: Mapping[str, Any], settings: Sequence[Setting]) -> list[str]:
    """`train` drops a preset's flag that does not apply. Across a sweep that is worth a line."""
    notes = []
    for name in preset:
        only = FLAGS[name].only
        if only and (idle := sum(not only.holds(setting.config) for setting in settings)):
            notes.append(
                f"The preset's --{name} needs {only.words}, so it has no effect at {idle} of "
                f"{plural(len(settings), 'point')}."
            )
    return notes
