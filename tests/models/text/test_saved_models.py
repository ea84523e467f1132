"""SavedModels in TF Hub's forms, all built here, and handles through a stand-in for kagglehub."""

import shutil
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from trainer.models.text import sources
from trainer.models.text_classifier import build

from trainer import Config, DataSpec, UsageError
from trainer.assembly.experiment import open_experiment

SPEC = DataSpec((), 2, "string")
HANDLE = "google/nnlm/tensorFlow2/en-dim128/1"


def lengths(texts):
    return tf.cast(tf.strings.length(texts), tf.float32)[:, None]


def save(folder, function, signature=False, dtype=tf.string):
    model = tf.Module()
    traced = tf.function(function, [tf.TensorSpec([None], dtype)], autograph=False)
    setattr(model, "serve" if signature else "__call__", traced)
    tf.saved_model.save(model, str(folder), traced if signature else None)
    return str(folder)


@pytest.mark.parametrize("form", ["folder", "graph", "zip", "gztar"])
def test_a_folder_or_an_archive_gives_the_models_vectors(
    form, saved_model, vectors, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    path = {"folder": saved_model, "graph": saved_model / "saved_model.pb"}.get(form)
    path = path or shutil.make_archive(tmp_path / "m", form, saved_model.parent, saved_model.name)
    found = build(SPEC, str(path)).encode(tf.constant(["au, av", "", "au, av"])).numpy()
    both = vectors[1][:2].sum(0) / 2**0.5
    assert found == pytest.approx(np.stack([both, 0 * both, both]), abs=1e-6)


def test_a_signature_serves_where_there_is_no_call(tmp_path):
    path = save(tmp_path, lambda texts: {"vectors": lengths(texts)}, signature=True)
    assert build(SPEC, path).encode(tf.constant(["abc"])).numpy().tolist() == [[3]]
    with pytest.raises(UsageError, match="has no variable, so it cannot be fine-tuned"):
        build(SPEC, path, fine_tune=True)


def test_the_tf1_format_of_elmo_can_be_used_frozen(tmp_path):
    v1, folder = tf.compat.v1, tmp_path / "module"
    with tf.Graph().as_default(), v1.Session() as session:
        texts = v1.placeholder(tf.string, [None])
        scaled = lengths(texts) * v1.get_variable("scale", initializer=[2.0, 3.0])
        outputs = {"elmo": scaled[:, None], "default": scaled}
        signatures = {"default": v1.saved_model.predict_signature_def({"text": texts}, outputs)}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, [], signatures)
        builder.add_meta_graph(["train"], signatures)
        builder.save()
    (folder / "tfhub_module.pb").write_bytes(b"\x08\x03")
    assert build(SPEC, str(folder)).encode(tf.constant(["ab"])).numpy().tolist() == [[4, 6]]
    with pytest.raises(UsageError, match="TF1 format, so it cannot be fine-tuned"):
        build(SPEC, str(folder), fine_tune=True)


@pytest.mark.parametrize(
    ("message", "function", "dtype"),
    [
        ("does not embed text", lambda x: x[:, None], tf.float32),
        (r"gives int32 of shape \(3,\)", lambda x: tf.strings.length(x), tf.string),
        ("several outputs", lambda x: {"a": lengths(x), "b": lengths(x)}, tf.string),
        ("not finite for the text ''", lambda x: 1 / lengths(x), tf.string),
    ],
)
def test_a_model_that_gives_no_vectors_is_refused(message, function, dtype, tmp_path):
    with pytest.raises(UsageError, match=message):
        build(SPEC, save(tmp_path, function, dtype=dtype)).encode(tf.constant(["a", ""]))


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_a_damaged_model_is_refused(name, saved_model, tmp_path):
    folder = shutil.copytree(saved_model, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:300])
    with pytest.raises(UsageError, match="cannot be loaded as a SavedModel"):
        build(SPEC, str(folder))


@pytest.mark.parametrize(
    "name",
    [
        f"kaggle:{HANDLE}",
        f"https://www.kaggle.com/models/{HANDLE}?tfhub-redirect=true",
        "https://kaggle.com/models/google/nnlm/frameworks/tensorFlow2/variations/en-dim128/versions/1",
    ],
)
def test_a_handle_goes_to_kagglehub(name, saved_model, monkeypatch, tmp_path):
    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path))
    stand_in = types.SimpleNamespace(model_download={HANDLE: str(saved_model)}.__getitem__)
    monkeypatch.setitem(sys.modules, "kagglehub", stand_in)
    with pytest.raises(UsageError, match="TRAINER_OFFLINE"):
        sources.find(name)
    monkeypatch.delenv("TRAINER_OFFLINE")
    assert sources.find(name) == (sources.SAVED_MODEL, saved_model)
    with pytest.raises(UsageError, match="could not be downloaded"):
        sources.find(name.replace("nnlm", "other"))
    monkeypatch.setitem(sys.modules, "kagglehub", None)
    with pytest.raises(UsageError, match=r"tf-towers\[hub\]"):
        sources.find(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("https://tfhub.dev/google/nnlm-en-dim128/2", "moved to Kaggle"),
        ("kaggle:google/nnlm", "OWNER/MODEL/FRAMEWORK"),
        ("https://example.invalid/glove.zip", "download the file"),
        ("absent.txt", "no such file"),
    ],
)
def test_other_names_get_a_remedy(name, message):
    with pytest.raises(UsageError, match=message):
        sources.find(name)


def test_fine_tuning_moves_the_models_own_trainable_variables(flags, tmp_path):
    model = tf.Module()
    model.parts = [tf.Variable([0.1, -0.2], trainable=number != 1) for number in range(3)]
    model.__call__ = tf.function(
        lambda texts: (lengths(texts) * model.parts[0] + model.parts[1]) * model.parts[2],
        [tf.TensorSpec([None], tf.string)],
        autograph=False,
    )
    tf.saved_model.save(model, str(tmp_path))
    config = Config(**flags, embeddings=tmp_path, model_args="fine_tune=true", towers=2)
    with open_experiment(config) as experiment:
        experiment.advance(2)
        saved = experiment.network.values()
        own = [part.numpy() for part in experiment.task.loaded.model.parts]
    assert [np.allclose(part, [0.1, -0.2]) for part in own] == [False, True, False]
    assert np.array_equal([saved[f"embedding/Variable_{number}"] for number in range(3)], own)


def test_a_folder_with_wildcards_in_its_name_is_loaded(saved_model, tmp_path):
    path, texts = shutil.copytree(saved_model, tmp_path / "nnlm[2]"), tf.constant(["au, av"])
    found, expected = (build(SPEC, str(each)).encode(texts).numpy() for each in (path, saved_model))
    assert np.array_equal(found, expected) and found.any()
