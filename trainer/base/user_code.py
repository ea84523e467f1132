"""Finds a user's function from `FILE.py:NAME` or `MODULE:NAME`, and calls it."""

import hashlib
import importlib
import importlib.util
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.base import credentials
from trainer.base.errors import UsageError, suggest

_PREFIX = "user_"
has_run = False  # whether this process has loaded any of the user's code


def source_file(reference: str, flag: str) -> Path | None:
    """The file behind a reference, found without running it. None for a module with no file."""
    place = reference.rpartition(":")[0]
    if place.endswith(".py"):
        path = Path(place).expanduser()
        if not path.is_file():
            others = sorted(str(other) for other in path.parent.glob("*.py"))
            hint = suggest(place, others) if others else "Check the path."
            raise UsageError(f"--{flag}={reference}: there is no file {place}. {hint}")
        return path.resolve()
    if place in sys.modules:
        origin = getattr(sys.modules[place], "__file__", None)
    else:
        _allow_imports_from(Path.cwd())
        try:
            spec = importlib.util.find_spec(place)
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            raise UsageError(
                f"--{flag}={reference}: no module named {place!r} can be imported. "
                "For a file, write FILE.py:NAME."
            )
        origin = spec.origin
    return Path(origin) if origin and origin.endswith(".py") else None


def load(reference: str, flag: str, anew: bool = False) -> Callable[..., Any]:
    """The function that `reference` names. An error in the user's file keeps its traceback.

    A file runs once in a process, and again if it is asked for `anew`.
    """
    global has_run
    has_run = has_run or not reference.startswith("trainer.models.")
    place, _, name = reference.rpartition(":")
    path = source_file(reference, flag)
    is_file = path is not None and place.endswith(".py")
    module = _import_file(path, anew) if path and is_file else importlib.import_module(place)
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise UsageError(
            f"--{flag}={reference}: {place} has no function {name!r}. {suggest(name, own)}"
        )
    return function


def call(function: Callable[..., Any], flag: str, *args: Any, keywords: Mapping[str, Any]) -> Any:
    """Calls `function`, refusing keywords that it does not take as a mistake in `flag`."""
    credentials.check_given(flag, keywords)
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        name = getattr(function, "__name__", "the function")
        takes = list(signature.parameters)[len(args) :]
        unknown = [key for key in keywords if key not in takes]
        if unknown:
            hint = suggest(unknown[0], takes) if takes else "It takes none."
            raise UsageError(f"--{flag}: {name} has no argument {unknown[0]!r}. {hint}") from None
        first = "the data's spec and then " if args else ""
        raise UsageError(f"{name}{signature} is called with {first}--{flag}: {error}.") from None
    return function(*args, **keywords)


def sendable(value: Any) -> tuple[dict[str, str], bytes]:
    """`value` for another process, which cannot find users' files by their modules' names."""
    modules = list(sys.modules.items())
    return {
        name: getattr(m, "__file__", "") for name, m in modules if name.startswith(_PREFIX)
    }, pickle.dumps(value)


def received(files: Mapping[str, str], data: bytes) -> Any:
    class Loader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in files:
                module = _import_file(Path(files[module])).__name__
            return super().find_class(module, name)

    return Loader(io.BytesIO(data)).load()


def _import_file(path: Path, anew: bool = False) -> ModuleType:
    # A name of its own, so that a user's `input.py` or `random.py` shadows nothing.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]
    name = f"{_PREFIX}{path.stem}_{digest}"
    if anew or name not in sys.modules:
        _allow_imports_from(path.parent)
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
