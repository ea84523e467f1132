import csv
import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax

from tests.cli.commands.served import run_of, variant_flags
from tests.support import saved_weights
from trainer.cli.main import main
from trainer.serving import writers

X = np.random.default_rng(5).normal(size=(7, 6)).astype("float32")


@pytest.fixture
def predict(in_tmp, capsys):
    """Gives the rows on standard output, and standard error."""
    np.save("x.npy", X)

    def run(name, *argv, dataset="x.npy", code=0):
        folder = run_of(name)
        capsys.readouterr()
        assert main(["predict", str(folder), f"--dataset={dataset}", *argv]) == code
        out, err = capsys.readouterr()
        return list(csv.DictReader(io.StringIO(out, newline=""))), err

    return run


def chances_of(name, inputs):
    w = saved_weights(run_of(name))
    hidden = np.tanh(inputs.reshape(len(inputs), -1) @ w["hidden/kernel"] + w["hidden/bias"])
    return softmax(hidden @ w["logits/kernel"] + w["logits/bias"], 1)


def columns(rows, prefix="probability:"):
    return np.array([[float(v) for k, v in row.items() if k.startswith(prefix)] for row in rows])


def test_classes_and_probabilities_match_numpy_in_uneven_batches(predict):
    rows, _ = predict("plain", "--live_weights", "--batch_size=3")
    expected = chances_of("plain", X)
    assert list(rows[0])[:4] == ["example", "class_name", "class_id", "probability:0"]
    assert [row["example"] for row in rows] == list("1234567")
    assert [int(row["class_name"]) for row in rows] == expected.argmax(1).tolist()
    np.testing.assert_allclose(columns(rows), expected, atol=1e-6)


def test_the_average_and_earlier_checkpoints_are_other_weights(predict):
    for argv in ([], ["--checkpoint=1", "--live_weights"]):
        assert np.abs(columns(predict("plain", *argv)[0]) - chances_of("plain", X)).max() > 1e-4


def test_every_format_holds_the_same_numbers(predict, in_tmp):
    for suffix in ("csv", "jsonl", "npz"):
        predict("plain", f"--output=out.{suffix}")
    with np.load("out.npz") as saved, open("out.csv") as table, open("out.jsonl") as lines:
        rows, objects = list(csv.DictReader(table)), [json.loads(line) for line in lines]
        assert np.array_equal(columns(rows).astype("float32"), saved["probabilities"])
        assert [o["probabilities"] for o in objects] == saved["probabilities"].tolist()
        assert [o["class_name"] for o in objects] == saved["class_name"].tolist()


def test_image_files_are_scaled_and_named(predict, in_tmp):
    images = np.random.default_rng(1).integers(256, size=(2, 8, 8, 3), dtype="uint8")
    (in_tmp / "new").mkdir()
    for name, image in zip(("a, b.png", "c.png"), images, strict=True):
        Image.fromarray(image).save(in_tmp / "new" / name)
    rows, _ = predict("images", dataset="new")
    assert [row["example"].rpartition("/")[2] for row in rows] == ["a, b.png", "c.png"]
    np.testing.assert_allclose(columns(rows), chances_of("images", images / 255), atol=1e-5)


def test_a_task_that_is_no_classifier_gives_its_outputs(predict):
    images = np.random.default_rng(1).integers(256, size=(4, 8, 8, 3), dtype="uint8")
    np.save("images.npy", images)
    rows, _ = predict("rbm", dataset="images.npy")  # three hidden units, and three classes
    w = saved_weights(run_of("rbm"))
    expected = expit((images.reshape(4, -1) > 127) @ w["rbm/kernel"] + w["rbm/hidden_bias"])
    assert list(rows[0]) == ["example", "hidden:0", "hidden:1", "hidden:2"]
    np.testing.assert_allclose(columns(rows, "hidden"), expected, atol=1e-12)


def test_only_known_logits_become_probabilities(predict, in_tmp):
    expected = chances_of("plain", X)
    rows, err = predict("plain", "--live_weights", variant_flags(in_tmp, "own"))
    np.testing.assert_allclose(columns(rows, "outputs:"), expected, atol=1e-6)
    assert '{"logits": ...}' in err
    rows, _ = predict("plain", "--live_weights", variant_flags(in_tmp, "named"))
    np.testing.assert_allclose(columns(rows), expected, atol=1e-6)
    np.testing.assert_allclose(columns(rows, "size")[:, 0], X.sum(1), atol=1e-5)


def test_text_stays_text_and_the_model_keeps_off_standard_output(predict):
    texts = ["=SUM(A1)", 'say "cash", now\nplease', "NA", "@home", "naïve"]
    with open("new.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])
    rows, err = predict("words", dataset="new.csv")
    assert [row["input"] for row in rows] == ["'=SUM(A1)", *texts[1:3], "'@home", "naïve"]
    assert {row["class_name"] for row in rows} <= {"'=spam", "ham"}
    assert "a model that talks" in err
    w = saved_weights(run_of("words"))
    unknown = np.tile(w["words/table/embeddings"][0], 4)
    second = expit(unknown @ w["words/out/kernel"] + w["words/out/bias"])[0]
    assert columns(rows)[2] == pytest.approx([1 - second, second], abs=1e-6)


def test_any_text_survives_csv():
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list('=+-@\t\r\n ,"a1é'), n % 6)) for n in range(600)]
    stream = io.StringIO(newline="")
    writers.as_csv(stream, [{"text": np.array(texts, object), "n": -np.arange(600)}], ())
    _, *rows = csv.reader(io.StringIO(stream.getvalue(), newline=""))
    assert [(cell.removeprefix("'"), int(n)) for cell, n in rows] == list(
        zip(texts, range(0, -600, -1), strict=True)
    )
    risky = [cell for cell, _ in rows if cell.lstrip().startswith(tuple("=+-@"))]
    assert all(cell[0] in "+-" and cell[1:].isdigit() for cell in risky)


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(predict, in_tmp):
    (kept := in_tmp / "out.csv").write_text("mine")
    assert "--overwrite" in predict("plain", "--output=out.csv", code=2)[1]
    broken = variant_flags(in_tmp, "mean")
    assert (
        "a row an example" in predict("plain", "--output=out.csv", "--overwrite", broken, code=2)[1]
    )
    assert kept.read_text() == "mine"
    assert not list(in_tmp.glob("*.partial"))
    predict("plain", "--output=out.csv", "--overwrite")
    assert len(kept.read_text().splitlines()) == 1 + len(X)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--dataset=wide.npy"], "shape (9,)"),
        (["--dataset=absent.csv"], "no file matches"),
        (["--output=out.xlsx"], "must end in .csv"),
        (["--output=absent/out.csv"], "no folder"),
        (["--dataset=in.csv", "--output=in.csv", "--overwrite"], "the file to be read"),
        (["--overwrite"], "no effect"),
        (["--devices=CPU:0,CPU:1"], "one device"),
        (["--towers=2"], "would ignore"),
    ],
)
def test_mistakes_are_refused(predict, in_tmp, argv, message):
    np.save("wide.npy", np.zeros((2, 9), "float32"))
    (in_tmp / "in.csv").write_text("1,2,3,4,5,6\n")
    rows, err = predict("plain", *argv, code=2)
    assert message in err
    assert not rows
