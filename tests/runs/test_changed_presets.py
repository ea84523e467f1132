"""A run or a sweep resumes with the version of a shipped preset that it began with."""

from pathlib import Path

import pytest

from tests.support import as_argv, largest_difference, saved_weights, toy
from trainer import Config, UsageError, train
from trainer.cli.main import main
from trainer.config import layers
from trainer.sweeps import ledger, plan

FIRST = toy("plain", "plain_data", steps=4, xla="off", lr_schedule="linear")
SECOND = FIRST | {"steps": 3, "batch_size": 8, "label_smoothing": 0.1}


def ship(name, flags):
    (layers.PRESETS / f"{name}.cfg").write_text("\n".join(as_argv(flags)))


@pytest.fixture
def release(in_tmp, monkeypatch):
    """Ships the preset `quick`, and gives a function that ships its next version."""
    monkeypatch.setattr(layers, "PRESETS", in_tmp / "presets")
    Path("presets/earlier").mkdir(parents=True)
    ship("quick", FIRST)
    return lambda: (ship("earlier/quick.1", FIRST), ship("quick", SECOND))


@pytest.mark.slow
def test_the_same_command_resumes_to_the_same_weights_and_says_why(release, capsys):
    command = ["--config=quick", "--seed=3", "--run_dir=run"]
    train(Config(config="quick", seed=3, run_dir="whole"))
    assert main([*command, "--stop_after=2"]) == 0
    release()
    for stop in (["--stop_after=3"], []):
        capsys.readouterr()
        assert main([*command, *stop]) == 0
        assert "the preset quick has changed" in capsys.readouterr().out
    assert largest_difference(saved_weights("run"), saved_weights("whole")) == 0


def test_a_new_run_begins_and_resumes_with_the_new_version(release, capsys):
    release()
    train(Config(config="quick", run_dir="run", stop_after=1))
    assert train(Config(config="quick", run_dir="run"))["step"] == 3
    assert "has changed" not in capsys.readouterr().out


def test_another_experiment_is_still_refused(release):
    train(Config(config="quick", run_dir="run", stop_after=1))
    release()
    ship("other", SECOND)
    Path("quick.cfg").write_text("\n".join(as_argv(SECOND)))
    for flags in ({"config": "quick", "seed": 1}, {"config": "other"}, {"config": "quick.cfg"}):
        with pytest.raises(UsageError, match="different experiment"):
            train(Config(**flags, run_dir="run"))


def test_a_sweep_is_found_again(release, capsys):
    held = layers.read_flagfile(layers.preset_path("quick"))
    begun = plan.make([{}], {}, held, 2, lambda config: None, skip_invalid=False)
    path = ledger.default_folder(begun, "quick")
    with ledger.claimed(path, begun):
        release()
    command = ["sweep", "--config=quick", "--seeds=2", "--dry_run"]
    for folder in ([], [f"--run_dir={path}"]):
        assert main([*command, *folder]) == 0
        told = capsys.readouterr().out
        assert str(path) in told and "The preset quick has changed" in told
    assert main([*command, "--run_dir=new"]) == 0
    assert "has changed" not in capsys.readouterr().out


def test_every_earlier_version_is_of_a_shipped_preset_and_resolves():
    versions = list(layers.PRESETS.glob("earlier/*.cfg"))
    assert versions
    for path in versions:
        name = path.name.partition(".")[0]
        assert path in layers.earlier_presets(name)
        assert Config(config=path).model == Config(config=name).model
