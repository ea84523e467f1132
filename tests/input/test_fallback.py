"""The length of a run on the sample that stands in for a model's own data."""

import json

import pytest
from trainer.input.loading import open_data

from tests.support import ROOT
from trainer import Config, train
from trainer.assembly.scheduling import schedule_of


def steps_of(**flags):
    config, data = open_data(Config(data_dir="absent", **flags))
    return schedule_of(config, data.examples).steps


def test_only_the_first_run_is_cut_to_a_minute_of_slow_steps(in_tmp):
    assert steps_of() == steps_of(model="cifar_cnn", towers=2) == 120
    assert steps_of(epochs=15) == 586
    assert open_data(Config(dataset="fashion_sample"))[0].epochs == 15
    assert steps_of(model="mlp") == steps_of(config="cifar_cnn_original") == 600


@pytest.mark.parametrize(
    ("recorded", "flagfile", "expected"),
    [
        ("586", "--epochs=15", 586),
        ("586", None, 586),
        ("120", None, 120),
        (None, "--steps=120", 120),
    ],
)
def test_a_run_resumes_with_the_length_that_it_began_with(in_tmp, recorded, flagfile, expected):
    source = next((ROOT / "tests" / "runs" / "format_1").rglob("run.json"))
    description = json.loads(source.read_text())
    description["experiment"].pop("steps", None)
    description["experiment"] |= {"steps": recorded} if recorded else {}
    (in_tmp / "run.json").write_text(json.dumps(description))
    if flagfile:
        (in_tmp / "flags.cfg").write_text(flagfile)
    assert steps_of(run_dir=in_tmp) == expected


@pytest.mark.slow
def test_the_first_run_learns(in_tmp):
    summary = train(Config(towers=2, data_dir="absent"))
    assert summary["step"] == 120 and summary["eval"]["accuracy"] > 0.7
