"""Files that are easily misread give their right examples, or a message with the cause."""

import io
import os
import struct
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from trainer.input import loading
from trainer.input.sources import pictures

from trainer import Config, UsageError


@pytest.fixture
def awkward(real_data):
    def opened(name, model="mlp", **flags):
        path = str(real_data / "awkward" / name)
        return loading.open_data(Config(model=model, dataset=path, **flags))[1]

    return opened


def test_times_with_dots_are_categories_and_months_are_dates(awkward):
    hours = awkward("times_with_dots.csv", label_column="Load").layout["column_features"]
    assert len(hours["categories"]["Time"]) == 24
    months = awkward("year_and_month.csv", label_column="Sales").layout["column_features"]
    assert list(months["text_dates"]) == ["Month"]


def test_a_second_header_a_strict_workbook_single_quotes_and_folders_of_texts_are_read(
    awkward, every
):
    data = awkward("two_header_rows.csv", label_column="grade")
    assert data.examples == 40 and data.layout["columns"] == ["length", "width"]
    data = awkward("strict_workbook.xlsx")
    assert (data.examples, data.spec.input_shape, data.spec.num_classes) == (40, (2,), 2)
    whole = {"test_split": 0, "validation_split": 0}
    data = awkward("single_quotes.csv", "text_classifier", **whole)
    second = 'stone stone dog green; dog small river "round" cat river'
    assert data.examples == 40 and every(data.dataset.train).inputs[1] == second
    data = awkward("text_folders", "text_classifier", **whole)
    assert data.spec.class_names == ("bad", "good")
    assert every(data.dataset.train).labels.tolist() == [0] * 5 + [1] * 5


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("whole_number_quantity.csv", {"label_column": "visitors"}, "classes or quantities"),
        ("shapes.arff", {}, "ARFF"),
        ("sparse.libsvm", {}, "LIBSVM"),
        ("sentence_pairs.jsonl", {"model": "text_classifier"}, "reads one text: choose it"),
    ],
)
def test_a_refusal_names_the_cause(name, flags, message, awkward):
    with pytest.raises(UsageError, match=message):
        awkward(name, **flags)


def test_conversations_are_sent_to_a_pretrained_model(awkward, real_data, refusal, tmp_path):
    with pytest.raises(UsageError, match="holds conversations.*--model=hf:NAME"):
        awkward("conversations.jsonl", "gpt")
    chats = pd.read_json(real_data / "awkward" / "conversations.jsonl", lines=True)
    chats.to_parquet(tmp_path / "chats.parquet")
    assert "holds conversations" in refusal(tmp_path / "chats.parquet")
    chats.assign(size=1.5, rank=2, age=3).to_json(
        tmp_path / "more.jsonl", orient="records", lines=True
    )
    assert "--label_column" in refusal(tmp_path / "more.jsonl", input_columns=("size",))


def test_many_whole_numbers_are_classes_only_if_something_says_so(load, refusal, tmp_path):
    frame, path = pd.DataFrame({"x": 0.5, "age": np.arange(90) % 30}), tmp_path / "a.csv"
    frame.to_csv(path, index=False)
    assert "labels=regression" in refusal(path, label_column="age")
    told = load(path, label_column="age", dataset_args={"labels": "classes"})
    frame.rename(columns={"age": "class"}).to_csv(path, index=False)
    assert load(path).class_names == told.class_names == tuple(map(str, range(30)))
    for kind, classes in ((int, 30), (float, None)):
        apart = frame[["x"]], frame["age"].to_numpy(kind)
        assert loading.open_data(Config(model="mlp", dataset=apart))[1].spec.num_classes == classes


def test_the_folders_of_a_partitioned_table_are_columns(load, refusal, every, tmp_path):
    frame = pd.DataFrame({"x": np.arange(8.0), "year": [2023] * 4 + [2024] * 4})
    frame["label"] = ["a/b", "a/b", "c", "c"] * 2
    frame.to_parquet(top := tmp_path / "seed=1", partition_cols=["year", "label"])
    data = load(top)
    inputs, labels = every(data.train)
    assert inputs.tolist() == frame[["x", "year"]].to_numpy().tolist()
    assert [data.class_names[label] for label in labels] == frame["label"].tolist()
    assert load(top / "year=2024").layout["columns"] == ["x"]
    for year, rows in frame.groupby("year"):
        (folder := tmp_path / "text" / f"year={year}").mkdir(parents=True)
        rows.drop(columns="year").to_csv(folder / "part.csv", index=False)
    assert "holds the column year" in refusal(tmp_path / "text")
    assert len(load(tmp_path / "text", dataset_args={"partitions": "none"}).train) == 8


@pytest.mark.parametrize(("lowest", "is_used"), [(0, False), (-1, True)])
def test_a_split_whose_labels_are_withheld_is_not_used(lowest, is_used, load, tmp_path):
    for name, labels in (("train", [lowest, 1]), ("validation", [1, 1]), ("test", [-1, -1])):
        frame = pd.DataFrame({"text": ["a b", "c"], "label": labels})
        frame.to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    data = load(tmp_path)
    assert len(data.validation) == 2 and (data.test is not None) == is_used


def test_a_null_text_is_not_an_empty_one(refusal, tmp_path):
    pd.DataFrame({"text": ["a b", "", None], "label": [0, 1, 0]}).to_parquet(tmp_path / "a.parquet")
    assert "row 3, column text: the text is null" in refusal(tmp_path / "a.parquet")


def workbook(path, last_row):
    """Three rows, and then this XML."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in (["x", "label"], [1.5, 0], [2.5, 1]):
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</sheetData>", last_row + b"</sheetData>"))
    return path


def test_a_formula_needs_its_value_and_an_error_is_no_gap(load, refusal, tmp_path):
    def with_cell(cell, row=4):
        xml = f'<row r="{row}"><c r="A{row}"{cell}</c><c r="B{row}"><v>1</v></c></row>'
        return workbook(tmp_path / f"{len(xml)}.xlsx", xml.encode())

    assert "cell A4: its formula was never" in refusal(with_cell("><f>A3*2</f><v/>"))
    for cell in ("><f>A3*2</f><v>5</v>", ' t="str"><f>""</f><v></v>', ">"):
        assert len(load(with_cell(cell), table_inputs="features").train) == 3
    error = with_cell(' t="e"><f>1/0</f><v>#DIV/0!</v>')
    assert "line 4, column x: '#DIV/0!' is not" in refusal(error)


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
from trainer.cli.main import main
for flag in sys.argv[1:]:
    assert main(["--model=mlp", flag]) == 2
"""


def test_what_is_past_a_limit_is_refused_under_caps_on_memory_time_and_disk(in_tmp):
    cells = {
        "below row 1,048,576": '<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>',
        "nearly empty": '<row r="1000000"><c r="XFD1000000"><v>1</v></c></row>',
        "unpacks to 30 MB": f'<row r="4"><c r="A4" t="str"><v>{"a" * 30_000_000}</v></c></row>',
    }
    books = [workbook(f"{n}.xlsx", xml.encode()) for n, xml in enumerate(cells.values())]
    flags = [*(f"--dataset={book}" for book in books), "--batch_size=1000000000"]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *flags],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert all(cause in done.stderr for cause in (*cells, "at most 16777216")), done.stderr


def test_a_picture_with_a_mistyped_tag_is_turned_upright():
    turned, resolution_as_text = (0x112, 3, 1, b"\6\0\0\0"), (0x11A, 2, 3, b"72\0\0")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    file, pixels = io.BytesIO(), np.zeros((8, 16), np.uint8)
    pixels[:, :8] = 255
    Image.fromarray(pixels).save(
        file, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    )
    found = pictures.decode(file.getvalue(), "a.jpg", (16, 8, 1), 8, 1.0, None)
    np.testing.assert_allclose(found[..., 0], np.rot90(pixels, -1), atol=2)
