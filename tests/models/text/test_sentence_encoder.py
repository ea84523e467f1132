"""The Hugging Face encoder against BERT in NumPy, and the cache of what it gave."""

import json
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import erf, softmax
from trainer.models.text import encodings
from trainer.models.text.sentence_encoder import Encoder
from trainer.models.text_classifier import build

from trainer import DataSpec, UsageError

SPEC = DataSpec((), 2, "string")
TOKENS = {"AU zz av": [2, 4, 1, 5, 3], "": [2, 3], "aw " * 30: [2, *[6] * 6, 3]}


def reference(folder, ids):
    """The last states of one text with no padding, a head at a time, in float64."""
    from safetensors.numpy import load_file

    w = {name: a.astype(np.float64) for name, a in load_file(folder / "model.safetensors").items()}

    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": np.arange(len(ids)), "token_type": 0}
    x = norm("embeddings", sum(w[f"embeddings.{k}_embeddings.weight"][i] for k, i in rows.items()))
    for at in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (dense(f"{at}.attention.self.{part}", x) for part in ("query", "key", "value"))
        heads = [softmax(q[:, h] @ k[:, h].T / 2, 1) @ v[:, h] for h in (slice(4), slice(4, 8))]
        mixed = dense(f"{at}.attention.output.dense", np.hstack(heads))
        x = norm(f"{at}.attention.output", x + mixed)
        inner = dense(f"{at}.intermediate.dense", x)
        inner *= (1 + erf(inner / 2**0.5)) / 2
        x = norm(f"{at}.output", x + dense(f"{at}.output.dense", inner))
    return x


def edited(folder, tmp_path, name, change):
    copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
    (copy / name).write_text(json.dumps(change(json.loads((copy / name).read_text()))))
    return copy


def test_padded_and_cut_texts_give_the_normalised_mean(encoder):
    found = build(SPEC, f"hf:{encoder}").encode(tf.constant(list(TOKENS))).numpy()
    means = np.stack([reference(encoder, ids).mean(0) for ids in TOKENS.values()])
    assert found == pytest.approx(means / np.linalg.norm(means, axis=1, keepdims=True), abs=1e-5)


def test_the_models_own_pooling_is_followed_and_changes_the_checksum(encoder, tmp_path):
    folder = edited(encoder, tmp_path, "1_Pooling/config.json", lambda _: {"pooling_mode": "cls"})
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    by_first = Encoder(folder)
    firsts = np.stack([reference(encoder, ids)[0] for ids in TOKENS.values()])
    assert by_first.embed([text.encode() for text in TOKENS]) == pytest.approx(firsts, abs=1e-5)
    assert by_first.checksum != Encoder(encoder).checksum


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda old: old | {"model_type": "mpnet"}, "model_type mpnet"),
        ("config.json", lambda old: old | {"num_hidden_layers": 3}, "cannot be read"),
        ("modules.json", lambda old: [*old, {"type": "models.Dense"}], "Normalize, Dense"),
        ("1_Pooling/config.json", lambda old: old | {"pooling_mode_max_tokens": True}, "pooling"),
        ("tokenizer.json", lambda old: [], r"tokenizer\.json"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(encoder, tmp_path, name, change, message):
    with pytest.raises(UsageError, match=message):
        build(SPEC, str(edited(encoder, tmp_path, name, change)))


def test_a_name_is_downloaded_once_and_never_offline(encoder, monkeypatch):
    here = []

    def cached(repository, name, revision):
        return str(encoder / name) if repository == "org/tiny" and name in here else None

    def download(repository, name, revision):
        if (repository, revision) != ("org/tiny", "v1"):
            raise ConnectionError(name)
        here.append(name)
        return str(encoder / name)

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(UsageError, match="TRAINER_OFFLINE"):
        build(SPEC, "hf:org/tiny@v1")
    monkeypatch.delenv("TRAINER_OFFLINE")
    for _ in range(2):
        assert "Use `predict`" in build(SPEC, "hf:org/tiny@v1").export_refusal
    assert here.count("model.safetensors") == 1
    with pytest.raises(UsageError, match=r"modules\.json of org/other could not be downloaded"):
        build(SPEC, "hf:org/other")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UsageError, match=r"tf-towers\[hf\]"):
        build(SPEC, "hf:org/tiny@v1")


def test_each_text_is_encoded_once_for_each_encoder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    asked = []

    def encode(texts):
        asked.extend(texts)
        return np.float32([[len(text), 1] for text in texts])

    assert encodings.cached("one", [b"abc", b"", b"abc"], 2, encode)[:, 0].tolist() == [3, 0, 3]
    assert encodings.cached("one", [b"de", b"abc"], 2, encode)[:, 0].tolist() == [2, 3]
    encodings.cached("two", [b"de"], 2, encode)
    assert asked == [b"", b"abc", b"de", b"de"]
    for file in (tmp_path / "encodings").iterdir():
        file.write_bytes(b"damaged" * 100)
    with pytest.raises(UsageError, match="Delete it"):
        encodings.cached("one", [b"abc"], 2, encode)
