"""The bundled sample that stands in for a model's own data, and how long a run on it is."""

import contextlib

from trainer.base import stores
from trainer.base.errors import UsageError
from trainer.config import rules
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
    most = _own_length(config) or (_FIRST_RUN_STEPS if is_first_run else _MOST_STEPS)
    steps = config.steps or (config.epochs or 0) * examples / config.batch_size
    return config.replace(steps=most) if steps > most else config


def _own_length(config: Config) -> int | None:
    """That of the run in --run_dir, if its schedule depends on it."""
    if config.run_dir:
        with contextlib.suppress(UsageError, ValueError):  # damage is reported when it is opened
            return int(folder.read_description(stores.local(config.run_dir))["experiment"]["steps"])
    return None
