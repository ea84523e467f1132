"""Keeps a run to the version of a shipped preset that it began with. No TensorFlow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.base import console
from trainer.base.errors import UsageError
from trainer.config import layers
from trainer.config.flag import Trait, having, parse_all
from trainer.config.schema import FLAGS, Config
from trainer.run_folder import folder

_DECISIVE = (*having(FLAGS, Trait.WEIGHTS), "steps", "epochs")


def kept(config: Config) -> Config:
    """The config with an earlier version of its preset, if its run folder recorded that one.

    Any other difference is left for the resume to refuse.
    """
    versions = layers.earlier_presets(config.config) if config.config else []
    if not (versions and config.run_dir and (recorded := _recorded(Path(config.run_dir)))):
        return config
    for version in versions:
        earlier = config.replace(config=str(version))
        changed = [name for name in _DECISIVE if getattr(earlier, name) != getattr(config, name)]
        if changed and all(recorded[name] == getattr(earlier, name) for name in changed):
            console.say(
                f"resume   with the values that the run recorded, as the preset {config.config} "
                "has changed since it began. For the new ones, use another --run_dir"
            )
            return earlier
    return config


def _recorded(run: Path) -> Mapping[str, Any]:
    """Empty if there is nothing to resume. A damaged folder is reported when it is opened."""
    run = run.expanduser()
    if not any(run.glob(f"{folder.CHECKPOINTS}/step_*[0-9]")):
        return {}
    try:
        held = parse_all(FLAGS, layers.read_flagfile(run / folder.FLAGS))
    except UsageError:
        return {}
    defaults = {name: FLAGS[name].default for name in _DECISIVE}
    return defaults | {"epochs": None} | held
