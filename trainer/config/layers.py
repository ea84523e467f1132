"""Resolves a run's flags: defaults, then the model's recipe, then `--config`, then the caller's."""

import ast
import importlib.util
import inspect
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.base import stores, user_code, wildcards
from trainer.base.encoding import encoding_of
from trainer.base.errors import UsageError, suggest
from trainer.config import stored
from trainer.config.flag import Flag, Trait, alternatives, parse_all


def _folder_of(package: str) -> Path:
    """Where a package's files are, found without running any of them."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent


PRESETS, _MODELS = _folder_of("trainer.configs"), _folder_of("trainer.models")
BUILT_IN_MODELS = tuple(sorted(path.stem for path in _MODELS.glob("[!_.]*.py")))


def resolve(
    declared: Mapping[str, Flag], given: Mapping[str, Any]
) -> tuple[dict[str, Any], frozenset[str], dict[str, Any]]:
    """Every flag's value, the names of those that the caller or the preset set, and the recipe."""
    top = parse_all(declared, {name: _reference(name, value) for name, value in given.items()})
    preset: dict[str, Any] = {}
    if "fork_from" in top and "init_from" in top:
        raise UsageError("--fork_from and --init_from exclude each other. Give one of them.")
    if "config" in top or "fork_from" in top:
        path = preset_path(top["config"]) if "config" in top else _flags_of(top["fork_from"])
        held = read_flagfile(path)
        if "vary" in held or "seeds" in held:
            raise UsageError(
                f"{path} describes a sweep. Run: python -m trainer sweep --config={top['config']}"
            )
        preset = parse_all(declared, held, f"{path}: ")
        if "config" in preset:
            raise UsageError(f"{path}: a flagfile cannot set --config. Include it with --flagfile.")
        if _names_other_data(declared, top, preset):
            preset = for_other_data(declared, preset)
        if (path.parent / "run.json").exists():
            stored.checked(path.parent, preset, [name for name in preset if name not in top])
    chosen = overlay(declared, preset, top, merge=True)
    model = chosen.get("model", declared["model"].default)
    recipe = parse_all(declared, recipe_in(model, given.get("model")), f"RECIPE of {model}: ")

    said = overlay(declared, recipe, chosen, merge=True)
    resolved = {name: flag.default for name, flag in declared.items()} | said
    if "steps" in said and "epochs" not in said:
        resolved["epochs"] = None
    return resolved, frozenset(chosen), recipe


def overlay(
    declared: Mapping[str, Flag],
    lower: Mapping[str, Any],
    upper: Mapping[str, Any],
    merge: bool = False,
) -> dict[str, Any]:
    """`upper` over `lower`. With `merge`, key=value flags are laid over each other key by key."""
    result = dict(lower)
    for group in alternatives(declared):
        if any(upper.get(name) is not None for name in group):
            result = {name: value for name, value in result.items() if name not in group}
    for name, value in upper.items():
        if merge and isinstance(value, Mapping) and name in result:
            value = type(value)({**result[name], **value})  # type: ignore[call-arg]
        result[name] = value
    return result


def for_other_data(declared: Mapping[str, Flag], flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` without those that describe their data set, which say nothing about another."""
    return {name: v for name, v in flags.items() if Trait.OF_DATASET not in declared[name].traits}


def absolute(flag: Flag, value: str) -> str:
    """A flag's value with any path in it made absolute. A name stays as it is."""
    place, colon, function = value.rpartition(":")
    if colon and place.endswith(".py"):
        return f"{Path(place).expanduser().absolute()}:{function}"
    path = Path(value).expanduser()
    if Trait.CODE not in flag.traits and (path.exists() or wildcards.matching(path)):
        return str(path.absolute())
    return value


def is_pretrained(model: str) -> bool:
    return model.startswith("hf:")


def is_ours(model: str) -> bool:
    """Whether none of the model's code is the user's."""
    return model in BUILT_IN_MODELS or is_pretrained(model)


def model_reference(model: str) -> str:
    """The built-in models are found by the same door as a user's."""
    if is_pretrained(model):
        return "trainer.models.hub.causal:build"
    return f"trainer.models.{model}:build" if model in BUILT_IN_MODELS else model


def checkpoint_in(fork_from: str) -> tuple[Path, str]:
    """The run folder, and the step or the word after its @, if there is one."""
    run, step = re.fullmatch(r"(.*?)(?:@(\d+|best|latest))?", fork_from).groups("")  # type: ignore[union-attr]
    return stores.local(run), step


def _flags_of(fork_from: str) -> Path:
    if not (path := checkpoint_in(fork_from)[0] / "flags.cfg").is_file():
        raise UsageError(
            f"--fork_from={fork_from}: {path.parent} is no run folder. Check the path."
        )
    return path


def preset_path(name: str) -> Path:
    own, shipped = stores.local(name), PRESETS / f"{name.removesuffix('.cfg')}.cfg"
    for path in (own, shipped, own / "flags.cfg"):
        if path.is_file():
            return path
    hint = suggest(name, sorted(path.stem for path in PRESETS.glob("*.cfg")), most=50)
    raise UsageError(f"--config={name}: there is no such file or preset. {hint}")


def read_flagfile(path: Path, including: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The flags of an absl flagfile, as text. `--flagfile` lines are relative to the file."""
    if path.resolve() in including:
        raise UsageError(f"{path} includes itself. Remove that --flagfile line.")
    try:
        raw = path.read_bytes()
        encoding = encoding_of(io.BytesIO(raw))
        lines = raw.decode(encoding).removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read as a flagfile: {error}.") from None
    flags: dict[str, Any] = {}
    for number, line in enumerate(map(str.strip, lines.splitlines()), 1):
        if not line or line.startswith(("#", "//")):
            continue
        name, equals, value = line.lstrip("-").partition("=")
        stray = re.search(r"\s(--|#)", re.sub(r"'[^']*'|\"[^\"]*\"", "", value))
        if not line.startswith("-") or not name.isidentifier() or stray:
            raise UsageError(
                f"{path}, line {number}: {line!r}. Write one --flag=value a line, and comments on "
                "lines of their own."
            )
        if name == "flagfile":
            flags |= read_flagfile(path.parent / value, (*including, path.resolve()))
        elif equals:
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            flags[name] = value[1:-1] if quoted else value
        else:
            flags[name.removeprefix("no")] = not name.startswith("no")
    return flags


def _names_other_data(
    declared: Mapping[str, Flag], upper: Mapping[str, Any], lower: Mapping[str, Any]
) -> bool:
    if "dataset" not in upper or "dataset" not in lower:
        return "dataset" in upper
    return len({absolute(declared["dataset"], layer["dataset"]) for layer in (upper, lower)}) > 1


def _reference(name: str, value: Any) -> Any:
    """The text that stands for an object passed from Python."""
    if name == "dataset" and not isinstance(value, str | os.PathLike):
        return f"<{getattr(value, 'name', '') or 'from Python'}>"
    if name not in ("model", "optimizer", "lr_schedule") or not callable(value):
        return value
    if not hasattr(value, "__name__") and hasattr(value, "weights"):
        raise UsageError(
            f"`{name}` must be a function that makes the {name}, so that the seed and the devices "
            "apply to it."
        )
    function = getattr(value, "func", value)
    if name == "lr_schedule" and not hasattr(function, "__name__"):
        function = type(function)
    module = getattr(function, "__module__", "__main__")
    source = getattr(inspect.getmodule(function), "__file__", None)
    by_file = source and module.startswith(("__main__", "user_"))
    return (
        f"{source if by_file else module}:{getattr(function, '__name__', 'function').strip('<>')}"
    )


def recipe_in(model: str, passed: Any, variable: str = "RECIPE") -> Mapping[str, Any]:
    """A literal dict in the model's file, read without importing TensorFlow."""
    if callable(passed):
        return getattr(passed, "__globals__", {}).get(variable, {})
    name = "hub/causal" if is_pretrained(model) else model
    path = _MODELS / f"{name}.py" if is_ours(model) else user_code.source_file(model, "model")
    for node in ast.parse(path.read_bytes(), str(path)).body if path else []:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if getattr(target, "id", "") == variable:
                try:
                    return dict(ast.literal_eval(node.value))
                except (ValueError, TypeError):
                    raise UsageError(
                        f'{path}: {variable} must be a literal dict, such as {{"epochs": 3}}.'
                    ) from None
    return {}
