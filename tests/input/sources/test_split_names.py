from pathlib import Path

import pytest
from trainer.input.sources import naming

from trainer.base.errors import UsageError


def grouped(names):
    groups = naming.by_split([Path("test_run", name) for name in names.split()])
    return {k: " ".join(str(p.relative_to("test_run")) for p in v) for k, v in groups.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("trainData.csv", "testData.csv"),
        ("trainingset.csv", "testingset.csv"),
        ("IrisTrain.csv", "IrisTest.csv"),
        ("UCITrain.csv", "UCIEval.csv"),
        ("train1.csv train2.csv", "test1.csv"),
        ("Xtrain.csv", "Xtest.csv"),
        ("mnisttrain.csv", "mnisttest.csv"),
        ("sat.trn", "sat.tst"),
        ("train.csv", "hold-out.csv"),
        ("trainset/a.csv trainset/2020/b.csv", "testset/a.csv"),
        ("split=train/part-0.csv", "split=test/part-0.csv"),
        ("train/test1.csv", "test/test2.csv"),
    ],
)
def test_training_and_test_files(train, test):
    assert grouped(f"{train} {test}") == {"train": train, "test": test}


def test_an_evaluation_set_is_the_split_that_is_still_free():
    assert grouped("trainData evalData testData")["validation"] == "evalData"
    assert grouped("trainData evalData valData")["test"] == "evalData"


@pytest.mark.parametrize(
    "names", ["latest.csv strain.csv", "interval.csv constraint.csv", "test1.csv test2.csv"]
)
def test_other_names_are_one_training_set(names):
    assert grouped(names) == {"train": names}


@pytest.mark.parametrize(
    "names", ["data.csv testData.csv", "valData.csv testData.csv", "train val test eval"]
)
def test_names_that_leave_doubt_are_refused(names):
    with pytest.raises(UsageError, match="not clear which"):
        grouped(names)


def test_a_folder_of_tables_does_not_train_on_its_test_file(tmp_path, load):
    (tmp_path / "trainData.csv").write_text("x,label\n1.5,a\n2.5,b\n3.5,a\n")
    (tmp_path / "testData.csv").write_text("x,label\n4.5,b\n")
    dataset = load(tmp_path)
    assert (len(dataset.train), dataset.test.all_labels().tolist()) == (3, [1])
