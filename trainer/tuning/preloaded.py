"""What the fork server imports, once for all the processes of a search. It starts no runtime."""

import importlib

from trainer.devices.startup import load_tensorflow

load_tensorflow()
importlib.import_module("trainer.tuning.steps")
