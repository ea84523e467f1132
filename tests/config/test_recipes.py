"""What a model's recipe may decide, and what it may not."""

import itertools

import pytest

from trainer import Config
from trainer.config import flagfile
from trainer.config.schema import FLAGS

RECIPE = {
    "dataset": "own.csv",
    "label_column": "y",
    "input_columns": "a,b",
    "dataset_args": "header=true",
    "augment": "flip",
    "place": "head=CPU:0",
    "towers": 2,
    "steps": 9,
    "warmup_fraction": 0.1,
    "gpu_memory_mb": 100,
    "weight_decay": 0.1,
    "tensorboard": True,
}


@pytest.fixture
def model(in_tmp):
    def with_recipe(recipe):
        (in_tmp / "m.py").write_text(f"RECIPE = {recipe}")
        return f"{in_tmp}/m.py:build"

    return with_recipe


def test_flags_cfg_keeps_whatever_overrode_the_recipe(model, in_tmp):
    overrides = {"augment": "", "place": "", "input_columns": "", "devices": "", "epochs": 5}
    overrides |= {"warmup_steps": 0, "gpu_memory_growth": False, "weight_decay": 0}
    overrides |= {"tensorboard": False, "dataset": "mnist"}
    for pairs in itertools.combinations(overrides.items(), 2):
        config = Config(model=model(RECIPE), **dict(pairs))
        (in_tmp / "flags.cfg").write_text(flagfile.text(config))
        replayed = Config(config=in_tmp)
        differing = [name for name in FLAGS if getattr(replayed, name) != getattr(config, name)]
        assert differing == ["config"], pairs
