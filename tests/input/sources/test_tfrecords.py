import gzip
import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from trainer.input.sources import Request, layout, open_inputs

from trainer.base.errors import UsageError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)


def png(pixels):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "PNG")
    return out.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(examples, name="data.tfrecord", compression=""):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(tmp_path / name), compression) as writer:
            for features in examples:
                example = tf.train.Example()
                for key, value in features.items():
                    values = value if isinstance(value, list) else [value]
                    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
                    own = getattr(example.features.feature[key], kind[type(values[0])])
                    own.value.extend(values)
                writer.write(example.SerializeToString())
        return tmp_path / name

    return write


def test_shards_by_pattern_plain_and_gzip(write, tmp_path, load):
    examples = [{"image/encoded": png(x), "image/class/label": i % 3} for i, x in enumerate(IMAGES)]
    write(examples[:2], "part-2")
    write([], "part-3")
    write(examples[2:], "part-10", "GZIP")
    rows = np.array([5, 0, 2, 2, 1])
    inputs, labels = load(tmp_path / "part-*").train.take(rows)
    assert np.array_equal(inputs, IMAGES[rows]) and np.array_equal(labels, rows % 3)


def test_raw_pixels(write, load, every, refusal):
    sides = {"height": 5, "width": 7, "depth": 3}
    stated = write([{"raw": x.tobytes(), "label": 1, **sides} for x in IMAGES], "stated")
    assert np.array_equal(every(load(stated).train).inputs, IMAGES)
    for pixels in (lambda x: x.tobytes(), lambda x: x.ravel().tolist()):
        bare = write([{"raw": pixels(x), "label": 1} for x in IMAGES])
        inputs = every(load(bare, dataset_args={"shape": "5x7x3"}).train).inputs
        assert inputs.dtype == np.uint8 and np.array_equal(inputs, IMAGES)
    assert "shape=HxWxC" in refusal(write([{"raw": b"\xff\xfe", "label": 1}]))


def test_named_features_and_new_files_without_labels(write, load, every):
    features = [{"v": [0.5, -i * 1.0], "t": f"é{i}".encode(), "n": i} for i in range(2)]
    path = write([{**own, "kind": [b"b", b"a"][own["n"]]} for own in features])
    dataset = load(path, input_columns=("v", "t"), label_column="kind")
    assert every(dataset.train).labels.tolist() == [1, 0]
    inputs, labels = every(open_inputs(Request(str(write(features, "new"))), layout(dataset)))
    assert labels is None and set(inputs) == {"v", "t"}
    assert inputs["v"].tolist() == [[0.5, 0], [0.5, -1]] and inputs["t"].tolist() == ["é0", "é1"]


def test_single_values_stay_as_they_are_unless_features_are_wanted(write, load, every):
    path = write([{"a": row / 2, "n": row, "label": row % 2} for row in range(4)])
    inputs = every(load(path, table_inputs="auto").train).inputs
    assert (inputs["a"][3].tolist(), inputs["n"].dtype) == ([1.5], np.int64)
    inputs, labels = every(load(path, table_inputs="features").train)
    assert inputs["numbers"][3].tolist() == [1.5, 3] and labels.tolist() == [0, 1, 0, 1]


def test_a_feature_that_a_record_lacks_is_a_gap(write, tmp_path, load, every):
    rows = [{"a": 0.5}, {"a": 1.5, "n": 7, "city": b"Oslo"}, {"n": 8}]
    write([own | {"label": row % 2} for row, own in enumerate(rows)], "set/trainData.tfrecord")
    write([{"a": 2.5, "label": 1}], "set/testData.tfrecord")
    dataset = load(tmp_path / "set", table_inputs="auto")
    inputs = every(dataset.train).inputs
    assert np.array_equal(inputs["numbers"], [[0.5, np.nan], [1.5, 7], [np.nan, 8]], equal_nan=True)
    assert inputs["text:city"].tolist() == ["", "Oslo", ""]
    assert dataset.test.all_labels().tolist() == [1]
    inputs = every(open_inputs(Request(str(write([{"n": 9}], "new"))), layout(dataset))).inputs
    assert np.array_equal(inputs["numbers"], [[np.nan, 9]], equal_nan=True)
    with pytest.raises(UsageError, match="has no 'a'"):
        open_inputs(Request(str(write([{"other": 9}], "new"))), layout(dataset))


@pytest.mark.parametrize("odd", [[1.0, 2.0], b"one"])
def test_a_feature_that_cannot_be_a_column_is_named(odd, write, load, refusal):
    path = write([{"a": 0.5, "b": 1.0, "label": 0}, {"a": 1.5, "b": odd, "label": 1}])
    assert "record 2: b is a" in refusal(path, table_inputs="features")
    assert len(load(path, table_inputs="features", input_columns=("a",)).train) == 2


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ({"x": [1.0, float("nan")], "label": 0}, "record 3: x[1] is nan"),
        ({"x": [1.0], "label": 0}, "record 3: x is a float_list of 1"),
        ({"x": [1.0, 2.0]}, "record 3 has no label"),
        ({"x": [1.0, 2.0], "label": 99}, "record 3: the label 99 is out of range"),
    ],
)
def test_flawed_examples_are_named(third, message, write, refusal):
    path = write([{"x": [1.0, 2.0], "label": 0}, {"x": [3.0, 4.0], "label": 1}, third])
    assert f"{path}, {message}" in refusal(path)


def test_damaged_files_are_named(write, refusal):
    path = write([{"x": 1.0, "label": 0}] * 3)
    content = path.read_bytes()
    third = f"record 3 (byte {len(content) * 2 // 3})"
    for damaged, message in (
        (content[:-5], f"{third} is damaged or cut short"),
        (content[:-6] + b"\xff" + content[-5:], f"{third} is damaged"),
        (gzip.compress(content)[:-12], "damaged or cut short"),
    ):
        path.write_bytes(damaged)
        assert message in refusal(path)


def test_records_written_by_another_tool(real_data, load, every):
    dataset = load(real_data / "tfrecords")
    assert (len(dataset.train), len(dataset.test), len(dataset.class_names)) == (128, 128, 10)
    inputs, labels = every(dataset.test)
    path = str(real_data / "tfrecords" / "cifar10_test.tfrecord")
    for row, record in enumerate(tf.compat.v1.io.tf_record_iterator(path)):
        features = tf.train.Example.FromString(record).features.feature
        assert labels[row] == features["label"].int64_list.value[0]
        image = Image.open(io.BytesIO(features["image"].bytes_list.value[0]))
        assert np.array_equal(inputs[row], image)
