"""What a model's recipe may decide, and what it may not."""

import itertools

import pytest
from trainer.input.loading import open_data

from trainer import Config, UsageError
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


def test_a_recipe_s_data_flags_serve_other_data_where_they_apply(model, in_tmp, capsys):
    (in_tmp / "other.csv").write_text("y,a,b,c\n" + "0,1,2,3\n1,4,5,7\n" * 5)
    spec = open_data(Config(model=model(RECIPE), dataset="other.csv"))[1].spec
    assert (spec.input_shape, spec.class_names) == ((2,), ("0", "1"))
    spec = open_data(Config(model=model(RECIPE), dataset="fashion_sample"))[1].spec
    assert spec.num_classes == 10 and "recipe's --dataset_args: 'header'" in capsys.readouterr().err
    with pytest.raises(UsageError, match="'shape' does not apply"):
        open_data(Config(model=model(RECIPE), dataset="fashion_sample", dataset_args="shape=2"))


def test_a_source_refuses_the_user_s_flag_and_drops_the_recipe_s(model, in_tmp, capsys):
    config = Config(model=model({"image_size": 8, "label_column": "y"}), dataset="fashion_sample")
    (in_tmp / "flags.cfg").write_text(flagfile.text(config))
    for each in (config, Config(config=in_tmp)):
        assert open_data(each)[1].spec.input_shape[:2] == (28, 28)
        assert "the recipe's --image_size=8 does not apply" in capsys.readouterr().err
    with pytest.raises(UsageError, match="--image_size=9 does not apply.*Leave it out"):
        open_data(config.replace(image_size=9))
