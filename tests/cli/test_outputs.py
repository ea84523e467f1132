"""A name that asks for a place or a format that is not written is refused."""

import os
from pathlib import Path

import pytest

from trainer import Config, UsageError
from trainer.cli.main import main
from trainer.serving import destination, vocabulary_files


@pytest.mark.parametrize(
    "argv",
    [
        ["--run_dir=ftp://host/run"],
        ["--run_dir=s3://key:secret@bucket/run"],
        ["sweep", "--run_dir=s3://bucket/sweep"],
        ["eval", "--run_dir=hdfs://host/run"],
        *([name, "--output=gs://bucket/out.csv"] for name in ("predict", "export", "compare")),
        *([name, "--output=hdfs://host/out"] for name in ("audit", "tune")),
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(in_tmp, capsys, argv):
    assert main(argv) == 2
    assert "it is a URL" in capsys.readouterr().err and os.listdir() == []


def test_nor_is_one_that_was_made_a_path():
    with pytest.raises(UsageError, match="it is a URL"):
        Config(run_dir=Path("gs://bucket") / "run")
    assert Config(run_dir="runs/12:00/a").run_dir == "runs/12:00/a"


def test_an_export_with_its_vocabulary_may_be_replaced_and_one_with_other_files_not(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    vocabulary_files.add(tmp_path, {"format": "corpus", "class_names": ["a"]})
    assert destination.checked(str(tmp_path), overwrite=True, saved_model=True) == tmp_path
    (tmp_path / "assets.extra" / "tf_serving_warmup_requests").touch()
    with pytest.raises(UsageError, match="no part of a SavedModel"):
        destination.checked(str(tmp_path), overwrite=True, saved_model=True)
