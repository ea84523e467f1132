"""Parses the command line, runs the command, and turns its outcome into an exit code."""

import gc
import importlib
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import flags

import trainer
from trainer.base import garbage, stores, user_code
from trainer.base.errors import Interrupted, RunError, UsageError, suggest
from trainer.cli import commands, program_cache
from trainer.cli import help as help_text
from trainer.cli.command import Command, Invocation
from trainer.config import values
from trainer.config.flag import flags_of, parse_all
from trainer.config.schema import FLAGS


def run() -> NoReturn:
    with program_cache.in_use():
        code = main(sys.argv[1:])
    # Python would take seconds to free the libraries and the graphs. Only a user's code can count
    # on that, as to flush a file that it left open.
    if not user_code.has_run:
        gc.freeze()
    sys.exit(code)


@garbage.kept_cheap
def main(argv: Sequence[str]) -> int:
    try:
        return _dispatch(list(argv))
    except (UsageError, RunError) as error:
        print(stores.with_urls(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError as error:
        line = traceback.extract_tb(error.__traceback__)[-1]
        print(
            f"error: Out of host memory in {line.name} ({line.filename}:{line.lineno}). Lower "
            "--batch_size or the size of the data, or use --input=stream.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt as stop:
        return 128 + (stop.signal if isinstance(stop, Interrupted) else 2)


def load_command(name: str) -> Command:
    return importlib.import_module(f"trainer.cli.commands.{name}").COMMAND


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    named = bool(argv) and not argv[0].startswith("-")
    name = argv.pop(0) if named else "train"
    if name not in commands.NAMES:
        raise UsageError(f"There is no command {name!r}. {suggest(name, commands.NAMES)}")
    if "--version" in argv:
        print(f"trainer {trainer.__version__}")
    elif "--helpfull" in argv or "--help" in argv or "-h" in argv:
        full = "--helpfull" in argv
        if named or full:
            print(help_text.of_command(name, load_command(name), full))
        else:
            print(help_text.overview({name: load_command(name) for name in commands.NAMES}))
    else:
        command = load_command(name)
        return command.run(parse(name, command, argv))
    return 0


def parse(name: str, command: Command, argv: list[str]) -> Invocation:
    declared = command.declared()
    parser = flags.FlagValues()
    for flag_name, flag in declared.items():
        spelled = _Switch if flag.parse is values.boolean else flags.ArgumentParser
        parser[flag_name] = flags.Flag(
            spelled(), None, flag_name, None, flag.help, boolean=spelled is _Switch
        )
    try:
        arguments = parser([name, *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        if error.flagname in FLAGS:
            raise UsageError(
                f"`{name}` would ignore --{error.flagname}. Drop it; `{name} --help` lists its "
                "flags."
            ) from None
        hint = suggest(f"--{error.flagname}", [f"--{known}" for known in declared], most=0)
        raise UsageError(f"There is no flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise UsageError(f"{error}. Write flags as --name=value.") from None
    if arguments and not command.arguments:
        raise UsageError(
            f"`{name}` takes flags only, not {arguments[0]!r}. "
            "Write flags as --name=value, after the command."
        )

    given = parse_all(declared, {key: parser[key].value for key in declared if parser[key].present})
    own: dict[str, Any] = {}
    if command.options:
        own = {key: given.pop(key) for key in flags_of(command.options) if key in given}
    return Invocation(given, command.options(**own) if command.options else None, arguments, argv)


class _Switch(flags.ArgumentParser):
    """Leaves a boolean's spelling to our parser, which also takes on and off."""

    def parse(self, argument: Any) -> Any:
        return argument
