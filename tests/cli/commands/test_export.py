import csv
import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.cli.commands.served import run_of, variant_flags
from trainer.cli.main import main

ELSEWHERE = """
import pathlib, sys
sys.modules["trainer"] = None  # importing it now fails, even where it is installed
import keras, numpy as np, tensorflow as tf

for export in sorted(pathlib.Path().glob("*/export*")):
    inputs = {name: tf.constant(v) for name, v in np.load(export.parent / "inputs.npz").items()}
    if export.suffix == ".keras":
        outputs = keras.saving.load_model(export)(inputs.get("inputs", inputs))
    else:
        loaded = tf.saved_model.load(str(export))
        outputs = loaded.signatures["serving_default"](**inputs)
        direct = loaded(inputs.get("inputs", inputs))
        assert all(np.array_equal(direct[name], outputs[name]) for name in outputs)
    arrays = {k: v.numpy().astype(str if v.dtype == "string" else "d") for k, v in outputs.items()}
    np.savez(export.parent / f"from_{export.name}.npz", **arrays)
"""


def export(name, output, *argv):
    return main(["export", str(run_of(name)), f"--output={output}", *argv])


@pytest.mark.slow
def test_exports_load_without_trainer_and_agree_with_predict(tmp_path):
    random = np.random.default_rng(3)
    small, large = (random.integers(256, size=(3, n, n, 3), dtype="uint8") for n in (8, 32))
    large[0] = 77  # a flat image, which standardising must not blow up
    cases = {
        "mixed": {"x": random.normal(size=(3, 6)).astype("f"), "ids": np.arange(9).reshape(3, 3)},
        "images": {"inputs": small},
        "rbm": {"inputs": small},
        "cifar_cnn": {"inputs": large},
        "cifar_fast": {"inputs": large},
        "words": {"inputs": np.array(["cash now", "lunch at noon you see", "unheard of"])},
    }
    exports = []
    for name, inputs in cases.items():
        (folder := tmp_path / name).mkdir()
        np.savez(folder / "inputs.npz", **inputs)
        if name == "words":
            with (folder / "new.csv").open("w", newline="") as file:
                csv.writer(file).writerows([["text"], *inputs["inputs"][:, None]])
            reading = [f"--dataset={folder / 'new.csv'}"]
        else:
            reading = [f"--dataset={folder / 'inputs.npz'}", f"--input_columns={','.join(inputs)}"]
        output = f"--output={folder / 'predicted.npz'}"
        assert main(["predict", str(run_of(name)), *reading, output]) == 0
        for kind in ("export",) if name == "words" else ("export", "export.keras"):
            assert export(name, folder / kind) == 0
            exports.append((folder, kind))

    done = subprocess.run(
        [sys.executable, "-I", "-c", ELSEWHERE], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for folder, kind in exports:
        expected, found = (
            dict(np.load(folder / f"{n}.npz")) for n in ("predicted", f"from_{kind}")
        )
        left_out = {"example", "input"} | ({"class_name"} if kind == "export.keras" else set())
        assert found.keys() == expected.keys() - left_out
        for key, values in found.items():
            if key == "class_name":
                assert values.tolist() == expected[key].tolist()
            else:
                np.testing.assert_allclose(values, expected[key], atol=1e-5, err_msg=str(folder))
    with zipfile.ZipFile(tmp_path / "images" / "export.keras") as archive:
        assert json.loads(archive.read("class_names.json")) == ["0", "1", "2"]


@pytest.mark.parametrize("kind", ["replaceable", "keras_ops"])
def test_own_layers_and_preparation_can_go_into_a_keras_file(in_tmp, kind):
    model = variant_flags(in_tmp, kind)
    np.save("x.npy", x := np.random.default_rng(0).normal(size=(4, 6)).astype("float32"))
    assert main(["predict", str(run_of("plain")), model, "--dataset=x.npy", "--output=p.npz"]) == 0
    assert export("plain", "m.keras", model) == 0
    found = keras.saving.load_model("m.keras")(x)["probabilities"]
    np.testing.assert_allclose(found, np.load("p.npz")["probabilities"], atol=1e-6)


def test_a_mixed_precision_run_exports_as_it_is_or_in_float32(in_tmp):
    assert export("half", "half.keras") == export("half", "full.keras", "--precision=float32") == 0
    images = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype="uint8")
    half, full = (keras.saving.load_model(f"{n}.keras")(images) for n in ("half", "full"))
    assert half["probabilities"].dtype == tf.float32
    assert 1e-6 < np.abs(half["probabilities"] - full["probabilities"]).max() < 0.05


@pytest.mark.parametrize(
    ("kind", "output", "message"),
    [
        ("custom", "m.keras", "the code of Doubled. Export a SavedModel"),
        ("lambda", "m.keras", "the code of Lambda"),
        ("function", "m.keras", "the code of squash"),
        ("misreplaced", "m.keras", "differs from that of `predict`"),
        ("tf_ops", "m.keras", "only Keras layers and keras.ops"),
        ("static", "m", "tf.shape(x)[0]"),
        ("python", "m", "tf.numpy_function"),
        ("batchwise", "m", "the rest of its batch"),
        ("hidden_table", "m", "Keep it as an attribute"),
        ("refusing", "m", "This one stays here."),
    ],
)
def test_what_would_not_load_or_would_differ_is_refused(in_tmp, capsys, kind, output, message):
    (in_tmp / "out").mkdir()
    assert export("plain", f"out/{output}", variant_flags(in_tmp, kind)) == 2
    assert message in capsys.readouterr().err
    assert not list((in_tmp / "out").iterdir())


def test_only_an_export_is_replaced_and_only_when_asked(in_tmp, capsys):
    assert export("plain", "m", variant_flags(in_tmp, "custom")) == 0
    first = (in_tmp / "m" / "saved_model.pb").read_bytes()
    assert export("plain", "m") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert export("plain", "m", "--overwrite") == 0
    assert (in_tmp / "m" / "saved_model.pb").read_bytes() != first

    (in_tmp / "m" / "notes.txt").write_text("mine")
    for output in ("m", run_of("plain"), "m/notes.txt", "m.onnx", "m.safetensors"):
        assert export("plain", output, "--overwrite") == 2
    assert (in_tmp / "m" / "notes.txt").read_text() == "mine"
