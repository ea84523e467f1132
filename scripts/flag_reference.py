"""Prints docs/flags.md, from the flags' own declarations. `make docs` runs it."""

from trainer.cli import commands
from trainer.cli.help import describe
from trainer.cli.main import load_command
from trainer.config.flag import Flag, flags_of
from trainer.config.schema import FLAGS

_INTRODUCTION = """# Flags

`make docs` writes this page from the code. `python -m trainer [COMMAND] --flag=value ...` takes a
flag from, in rising order: its default here, the model's `RECIPE`, `--config`, the command line.
A flag on the command line that would have no effect is refused, or
[draws a warning](runs.md#flags-with-no-effect); one from a recipe or a preset is
dropped. `--steps` takes back an earlier `--epochs`, and likewise for other pairs that say one thing
in two ways. `key=value` flags are merged key by key. A switch is `--name`, `--noname` or
`--name=on|off`.

`--config` names a preset in [configs/](../configs), a flagfile (one `--flag=value` a line, `#`
comments, `--flagfile=OTHER` to include), or a run folder.

| Exit code | Meaning |
|---|---|
| 0 | done |
| 1 | the run failed, or a check found what it looks for |
| 2 | a mistake in flags or input |
| 130, 143 | saved and stopped on Ctrl-C or SIGTERM |"""


def _table(flags: dict[str, Flag]) -> str:
    escaped = {
        name: describe(flag).translate({ord(c): f"\\{c}" for c in "|*<"})
        for name, flag in flags.items()
    }
    rows = [f"| `--{name}` | {text} |" for name, text in escaped.items()]
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows])


def reference() -> str:
    parts = [_INTRODUCTION]
    for name in commands.NAMES:
        command = load_command(name)
        parts += [
            f"## {name} {command.arguments}".strip(),
            command.summary,
            f"```sh\n{command.example}\n```",
        ]
        if name == "train":
            for group in dict.fromkeys(flag.group for flag in FLAGS.values()):
                parts += [
                    f"### {group}",
                    _table({k: f for k, f in FLAGS.items() if f.group == group}),
                ]
            continue
        own = flags_of(command.options) if command.options else {}
        parts += [_table(own)] if own else []
        shared = [flag for flag in command.flags if flag not in own]
        others = [flag for flag in FLAGS if flag not in shared]
        if shared:
            listed = ", ".join(f"`--{flag}`" for flag in min(shared, others, key=len))
            parts.append(
                f"It takes {'all' if len(others) < len(shared) else 'these'} flags of "
                f"`train`{' but' if len(others) < len(shared) else ':'} {listed}."
            )
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
