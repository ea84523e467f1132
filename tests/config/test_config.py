import dataclasses
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from trainer import Config, UsageError
from trainer.cli.main import load_command
from trainer.config import flagfile, layers, values


def test_flags_beat_the_preset_which_beats_the_recipe(tmp_path):
    preset = tmp_path / "mine.cfg"
    preset.write_text(
        "# "
        "mine\n--model=mlp\n--learning_rate=0.5\n--steps=7\n--model_args=hidden=3,dropout=0.1\n--nesterov\n"
    )
    config = Config(config=preset, learning_rate=0.25, model_args="hidden=(4, 5)")
    assert (config.batch_size, config.learning_rate, config.nesterov) == (32, 0.25, True)
    assert (config.steps, config.epochs) == (7, None)
    assert config.model_args == {"hidden": (4, 5), "dropout": 0.1}
    assert (config.replace(epochs=2).steps, config.replace(learning_rate=None).learning_rate) == (
        None,
        0.5,
    )
    assert config.replace(optimizer="adam").nesterov is False
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


@pytest.mark.parametrize(
    "name", [p.stem for p in layers.PRESETS.glob("*.cfg") if not p.stem.startswith("sweep")]
)
def test_a_preset_resolves_and_writes_back_as_itself(name, tmp_path):
    config = Config(config=name)
    (tmp_path / "flags.cfg").write_text(flagfile.text(config))
    assert flagfile.text(Config(config=tmp_path)) == flagfile.text(config)
    assert layers.preset_path(name).read_text().startswith("# ")


def test_any_arguments_survive_a_flagfile(tmp_path):
    draws = random.Random(0)
    pool = [
        1,
        -2.5,
        1e-9,
        True,
        None,
        "",
        "a b",
        "x,y=1",
        "12",
        "true",
        "it's",
        '"',
        "é",
        "a --b",
        "x #1",
        (1, 2),
        [3, "a,b"],
        {"k": 1},
        "(",
        "/a/b.txt",
    ]
    for _ in range(200):
        arguments = {f"k{number}": draws.choice(pool) for number in range(draws.randrange(1, 4))}
        (tmp_path / "flags.cfg").write_text(flagfile.text(Config(model_args=arguments)))
        assert Config(config=tmp_path).model_args == arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_flagfile_may_come_from_any_editor(tmp_path, encoding):
    (tmp_path / "base.cfg").write_text("--seed=4")
    text = '--flagfile=base.cfg\r\n\r\n  --towers=2 \r\n--nosoft_placement\r\n--dataset="my é.csv"'
    (tmp_path / "a.cfg").write_bytes(text.encode(encoding))
    config = Config(config=tmp_path / "a.cfg")
    assert (config.seed, config.towers, config.soft_placement, config.dataset) == (
        4,
        2,
        False,
        "my é.csv",
    )


@pytest.mark.parametrize(
    "line",
    [
        "towers=2",
        "--towers 2",
        "--towers=2 --seed=1",
        "--towers=2 # two",
        "--tower=2",
        "--flagfile=a.cfg",
        "--config=x",
    ],
)
def test_a_bad_flagfile_is_named(tmp_path, line):
    (tmp_path / "a.cfg").write_text(line)
    with pytest.raises(UsageError, match=r"a\.cfg"):
        Config(config=tmp_path / "a.cfg")


def test_a_recipe_is_read_without_running_its_file(tmp_path):
    (tmp_path / "m.py").write_text('raise SystemExit\nRECIPE = {"batch_size": 7}')
    assert Config(model=f"{tmp_path}/m.py:build").batch_size == 7


def test_every_usual_spelling_of_a_device():
    spellings = "/gpu:0,GPU:0,gpu,/device:CPU:1,/job:localhost/replica:0/task:0/device:GPU:2"
    spellings += ",/physical_device:GPU:1"
    assert Config(devices=spellings).devices == (
        "GPU:0",
        "GPU:0",
        "GPU:0",
        "CPU:1",
        "GPU:2",
        "GPU:1",
    )


def test_step_ranges():
    assert [list(r) for r in values.ranges("10-12,500")] == [[10, 11, 12], [500]]


def test_a_released_flag_stays():
    """Scripts depend on these names. Add to the list, and never take from it."""
    for line in (Path(__file__).parent / "released_flags.txt").read_text().splitlines():
        command, *names = line.split()
        assert set(names) <= load_command(command).declared().keys()


def test_a_config_is_resolved_without_the_rest_of_the_project():
    code = "import sys, trainer; trainer.Config(config='cifar86'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("trainer.")}
    assert packages <= {"base", "config"}
    assert "mlp" in layers.BUILT_IN_MODELS and not {"text", "__init__"} & {*layers.BUILT_IN_MODELS}


@pytest.mark.parametrize("name", ["batch_size", "eval_batch_size"])
def test_a_batch_past_the_limit_is_refused_before_anything_is_read(name):
    with pytest.raises(UsageError, match="at most 16777216"):
        Config(model="mlp", **{name: 10**9})
