"""Tokens and passwords among a function's arguments reach the function, and no file."""

from pathlib import Path

import pytest

import trainer
from tests.support import ROOT
from trainer import UsageError
from trainer.base.credentials import WITHHELD, withheld
from trainer.cli.main import main

SECRET = "s3cr3t-value"
CODE = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests import toys

def data(token, rows=40):
    assert token == {SECRET!r}
    return tuple((x, y % 2) for x, y in toys.plain_data(rows))

def batches(batch_size, seed, steps, token):
    assert token == {SECRET!r}
    yield from toys.counted_batches(batch_size, seed, steps)

def build(spec, api_key):
    assert api_key == {SECRET!r}
    return toys.two_classes(spec)
"""
OF_DATA, OF_MODEL = f"--dataset_args=token={SECRET}", f"--model_args=api_key={SECRET}"
FLAGS = ["--model=own.py:build", OF_DATA, OF_MODEL, "--xla=off", "--batch_size=8", "--steps=2"]


@pytest.fixture(autouse=True)
def _own_code(in_tmp):
    Path("own.py").write_text(CODE)


def files_that_have_it(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert len(files) > 5
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


def test_credentials_are_found_by_name_and_in_urls():
    kept = {"pad_token": "<p>", "max_tokens": 9, "label_key": "y", "url": "https://a.test/x?v=1"}
    kept |= {"token": None, "auth": False}
    assert withheld(kept) == kept
    given = {"HF_TOKEN": "a", "db_password": 12, "headers": {"X-Api-Key": "b", "Accept": "c"}}
    assert withheld(given) == {
        "HF_TOKEN": WITHHELD,
        "db_password": WITHHELD,
        "headers": {"X-Api-Key": WITHHELD, "Accept": "c"},
    }
    assert withheld(["db://me:pw@host:5/x?sig=s&v=1"]) == [
        f"db://me:{WITHHELD}@host:5/x?sig={WITHHELD}&v=1"
    ]


@pytest.mark.parametrize("data", ["data", "batches"])
def test_a_run_stores_none_and_resumes(capsys, data):
    argv = [*FLAGS, f"--dataset=own.py:{data}", "--run_dir=run", "--tensorboard"]
    assert main([*argv, "--stop_after=1"]) == 0 and main(argv) == 0
    assert files_that_have_it("run") == []
    assert SECRET not in "".join(capsys.readouterr())


def test_they_are_asked_for_where_they_are_needed(capsys):
    assert main([*FLAGS, "--dataset=own.py:data", "--run_dir=run"]) == 0
    for argv, flag in (
        (["eval", "run", OF_MODEL], "--dataset_args=token=VALUE"),
        (["--config=run", OF_MODEL], "--dataset_args=token=VALUE"),
        (["export", "run", "--output=m.keras"], "--model_args=api_key=VALUE"),
    ):
        assert main(argv) == 2 and flag in capsys.readouterr().err
    with pytest.raises(UsageError, match="api_key has a credential"):
        trainer.load("run")
    assert trainer.load("run", model_args={"api_key": SECRET}).name == "two"
    assert main(["eval", "run", OF_DATA, OF_MODEL]) == 0
    assert main(["export", "run", "--output=m.keras", OF_MODEL]) == 0


@pytest.mark.slow
def test_a_sweep_stores_none_whether_they_are_typed_or_in_its_flagfile(capsys):
    Path("own.cfg").write_text(f"--dataset=own.py:data\n{OF_DATA},rows=50\n")
    flags = [flag for flag in FLAGS if flag != OF_DATA]
    argv = ["sweep", "--config=own.cfg", *flags, "--vary=learning_rate=0.1|0.2", "--seeds=1"]
    for _ in range(2):
        assert main([*argv, "--run_dir=sweep"]) == 0
    assert files_that_have_it("sweep") == []
    assert SECRET not in "".join(capsys.readouterr())
