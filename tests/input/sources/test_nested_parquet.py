"""Parquet as the Hugging Face Hub has it."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from trainer.input.sources import Request, open_inputs

IDS = [[5, 6, 7], [8], [9, 3]]


def saved(path, metadata=None, **columns):
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=2)
    return path


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def test_pictures_with_the_names_of_their_classes(load, refusal, every, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(600, 4, 6, 3), dtype=np.uint8)
    info = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["b", "a"]}}}})}
    for name, rows, label in (("train-0", 0, 0), ("train-1", 300, 1), ("test-0", 0, -1)):
        own = {"img": [*map(png, pixels[rows : rows + 300])], "label": [label] * 300}
        path = saved(tmp_path / f"{name}.parquet", info, **own, source=["x"] * 300)
    data = load(tmp_path)
    assert data.class_names == ("b", "a") and data.test is None
    np.testing.assert_array_equal(every(data.train).inputs, pixels)
    assert every(data.train).labels.tolist() == [0] * 300 + [1] * 300
    new = every(open_inputs(Request(str(path)), data.layout))
    assert new.labels is None and (new.inputs == pixels[:300]).all()
    saved(path, img=[png(pixels[0]), {"bytes": None, "path": "a.png"}], label=[0, 1])
    assert "test-0.parquet, row 2 cannot be read as an image" in refusal(tmp_path)


def test_lists_of_ids_are_padded_when_that_is_asked_for(load, refusal, every, tmp_path):
    path = saved(tmp_path / "a.parquet", idx=[1, 2, 3], ids=IDS, label=["y", "n", "y"])
    assert "1 to 3 items. Pass --length_buckets" in refusal(path)
    assert "length 3" in refusal(path, length_buckets=(2,))
    data = load(path, length_buckets=(2, 4))
    assert every(data.train).inputs.tolist() == [[5, 6, 7, 0], [8, 0, 0, 0], [9, 3, 0, 0]]
    assert data.class_names == ("n", "y") and every(data.train).labels.tolist() == [1, 0, 1]
    new = open_inputs(Request(str(saved(tmp_path / "b.parquet", ids=[[1, 2]]))), data.layout)
    assert every(new).inputs.tolist() == [[1, 2, 0, 0]]


def test_a_text_beside_lists_is_the_input_unless_others_are_named(load, every, tmp_path):
    vectors = [[0.5, 1.0], [2.0, 3.0], [4.0, 5.0]]
    path = saved(tmp_path / "a.parquet", text=["a", "b", "c"], v=vectors, ids=IDS, label=[0, 1, 0])
    assert every(load(path).train).inputs.tolist() == ["a", "b", "c"]
    found = every(load(path, input_columns=("v", "ids"), length_buckets=(3,)).train).inputs
    assert found["v"].tolist() == vectors and found["ids"][1].tolist() == [8, 0, 0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [([[1], None], "row 2: x is null"), ([[1], [None]], "finite"), ([["a"], ["b"]], "flat list")],
)
def test_what_is_no_number_is_refused(cells, message, refusal, tmp_path):
    assert message in refusal(saved(tmp_path / "a.parquet", x=cells, label=[0, 1]))
