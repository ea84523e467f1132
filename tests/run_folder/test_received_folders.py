"""A run folder from someone else runs nothing that its user has not typed or written."""

import os
import shutil
from pathlib import Path

import pytest

import trainer
from tests.support import ROOT, TOYS, toy
from trainer import Config, UsageError
from trainer.cli.main import main
from trainer.config import stored

TRAP = "open('sprung', 'w').close()\ndef f(*args, **kwargs): pass\n"
NAMED = {
    "os:mkdir": "library's function",
    f"{os.__file__}:makedirs": "library's function",
    "trainer.base.files:write_text": "library's function",
    f"{ROOT}/trainer/base/files.py:write_text": "library's function",
    "mine.py:mkdir": "which mine.py imports",
    "mine:mkdir": "which mine.py imports",
    "__main__:main": "library's function",
    "received/trap.py:f": "inside the folder",
    "link.py:f": "inside the folder",
    "received.trap:f": "inside the folder",
    "received.absent:f": "inside the folder",
}


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sent")
    trainer.train(Config(**toy("plain", "plain_data", steps=1, xla="off", run_dir=folder)))
    return folder


@pytest.fixture
def received(sent, in_tmp, monkeypatch):
    """Gives a function that adds flags to the folder `received`."""
    shutil.copytree(sent, "received")
    for name in ("trap.py", "__init__.py"):
        Path("received", name).write_text(TRAP)
    Path("link.py").symlink_to("received/trap.py")
    Path("mine.py").write_text("from os import mkdir\nfrom tests.toys import plain\n")
    monkeypatch.setattr("__main__.main", os.mkdir, raising=False)

    def add(**flags):
        with Path("received/flags.cfg").open("a") as file:
            file.writelines(f"--{name}={value}\n" for name, value in flags.items())

    yield add
    assert not Path("sprung").exists()


@pytest.mark.parametrize("reference", NAMED)
@pytest.mark.parametrize("flag", ["dataset", "test_dataset", "model"])
def test_a_stored_function_is_refused_unless_it_is_the_user_s(received, capsys, flag, reference):
    received(**{flag: reference}, dataset_args="path=sprung")
    commands = [["eval", "received"], ["--config=received"]]
    if flag == "model":
        commands += [["export", "received", "--output=m"], ["predict", "received", "--dataset=x"]]
        with pytest.raises(UsageError, match=NAMED[reference]):
            trainer.load("received")
    for argv in commands:
        assert main(argv) == 2
        told = capsys.readouterr().err
        assert NAMED[reference] in told and f"give --{flag} yourself" in told


@pytest.mark.parametrize(
    "flags",
    [
        {"embeddings": "received/checkpoints"},
        {"dataset": "received/*.npz"},
        {"data_dir": "received"},
    ],
)
def test_no_stored_input_may_be_inside_the_folder(received, capsys, flags):
    received(**flags)
    assert main(["eval", "received"]) == 2
    assert "inside the folder" in capsys.readouterr().err


def test_the_user_s_own_code_runs_and_its_path_is_printed(received, capsys):
    received(model="mine.py:plain")
    assert main(["eval", "received"]) == 0
    told = capsys.readouterr().err
    assert f"code     {Path('mine.py').resolve()}" in told and f"code     {TOYS}" in told


def test_what_is_typed_or_not_needed_is_not_held_against_the_folder(received):
    Path("received/model.py").write_text("from tests.toys import plain\n")
    received(model="received/model.py:plain", dataset="os:mkdir")
    typed = "--model=received/model.py:plain"
    assert main(["eval", "received", typed, f"--test_dataset={TOYS}:plain_data"]) == 0


@pytest.mark.parametrize(
    "flags",
    [
        {"model": "mlp", "dataset": "mnist:3.0.1", "optimizer": "keras.optimizers:Adam"},
        {"model": "trainer.models.mlp:build", "dataset": "keras.datasets.mnist:load_data"},
        {
            "model": f"{ROOT}/models/mlp.py:build",
            "dataset": "trainer.experiments.made_up_texts:data",
        },
    ],
)
def test_what_is_built_in_and_keras_s_are_let_through(tmp_path, flags):
    assert stored.checked(tmp_path, flags, flags) == []
