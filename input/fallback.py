"""The bundled sample that stands in for a model's own data, and how long a run on it is."""

import contextlib
from pathlib import Path

from trainer.base.errors import UsageError
from trainer.config import layers, rules
from trainer.config.schema import FLAGS, Config
from trainer.run_folder import folder

DATASET = "fashion_sample"
_MOST_STEPS = 600
# The default model is a newcomer's first run. This is a minute at half a second a step.
_FIRST_RUN_STEPS = 120


def shortened(config: Config, examples: int) -> Config:
    """The config of a brief run on the sample, unless the caller gave a length."""
    if rules.given(config, "steps") or rules.given(config, "epochs"):
        return config
    has_preset_length = rules.chosen(config, "steps") or rules.chosen(config, "epochs")
    is_first_run = config.model == FLAGS["model"].default and not has_preset_length
    most = _FIRST_RUN_STEPS if is_first_run and not _began_longer(config) else _MOST_STEPS
    steps = config.steps or (config.epochs or 0) * examples / config.batch_size
    return config.replace(steps=most) if steps > most else config


def _began_longer(config: Config) -> bool:
    """Whether --run_dir holds a run from when the first run was as long as any other."""
    path, lengths = Path(config.run_dir or "").expanduser(), []
    if not config.run_dir or not (path / folder.DESCRIPTION).is_file():
        return False
    with contextlib.suppress(UsageError):  # a damaged folder is reported when it is opened
        # run.json has the length only if the schedule depends on it.
        lengths.append(folder.read_description(path)["experiment"].get("steps"))
        lengths.append(layers.read_flagfile(path / folder.FLAGS).get("steps"))
    return str(_FIRST_RUN_STEPS) not in lengths
