import gzip
import math
import unicodedata
import zipfile

import numpy as np
import pytest
from scipy.special import log_softmax
from trainer.input.loading import open_data

from tests import language
from tests.language import LANGUAGE, flags, random_text, written
from tests.support import as_argv, largest_difference, saved_weights, start, trained_weights
from trainer import Config, UsageError, train
from trainer.assembly.experiment import open_experiment

TEXT = random_text()


@pytest.fixture
def book(tmp_path):
    return written(tmp_path / "book.txt", TEXT)


def opened(path, **others):
    return open_data(Config(**flags(path, **others)))[1]


def spelled(data, ids):
    return "".join(data.spec.class_names[number] for number in np.ravel(ids))


def whole(split):
    return split.take(np.arange(len(split)))


@pytest.mark.parametrize("seed", range(20))
def test_every_start_trains_and_each_held_out_token_is_predicted_once(tmp_path, seed):
    random = np.random.default_rng(seed)
    context, size = int(random.integers(1, 20)), int(random.integers(200, 400))
    text, test_split = random_text(size, "abcé€😀\n", seed), seed % 2 * 0.2
    data = opened(written(tmp_path / "a.txt", text), context=context, test_split=test_split)
    assert data.spec.class_names == tuple(sorted(set(text)))
    assert data.spec.input_shape == data.spec.label_shape == (context,)

    for name, share in (("test", test_split), ("validation", 0.1)):
        if share:
            inputs, labels = whole(data.held_out()[name])
            assert 0 <= labels.size - share * len(text) < context
            assert spelled(data, labels) == text[-labels.size :]
            assert spelled(data, inputs) == text[-labels.size - 1 : -1]
            text = text[: -labels.size]
    inputs, labels = whole(data.dataset.train)
    starts = range(len(text) - context)
    assert [spelled(data, row) for row in inputs] == [text[n : n + context] for n in starts]
    assert [spelled(data, row) for row in labels] == [text[n + 1 : n + 1 + context] for n in starts]
    assert np.array_equal(data.dataset.train.all_labels(), labels)
    assert data.examples == (len(text) - 1) // context


def test_validation_can_be_turned_off(book):
    data = opened(book, validation_split=0)
    assert not data.held_out() and len(data.dataset.train) == len(TEXT) - 8


def test_without_the_flag_a_text_file_is_still_a_table(tmp_path):
    path = written(tmp_path / "rows.txt", "a,label\n" + "0.5,x\n1.5,y\n" * 20)
    assert opened(path, context=None).spec.class_names == ("x", "y")
    assert "," in opened(path).spec.class_names
    with pytest.raises(UsageError, match="--context=8 does not apply to a table"):
        opened(path.rename(tmp_path / "rows.csv"))


ACCENTED = "Café au lait, naïve “résumé”.\n\n  Ça coûte 3 €.\n" * 10
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", [*SAVED_AS, "zip", "named"])
def test_however_it_was_saved_it_is_the_same_text(tmp_path, form):
    path, args = tmp_path / "saved", {"encoding": "mac_roman"} if form == "named" else {}
    if form == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("text8", ACCENTED)
    else:
        path.write_bytes(ACCENTED.encode("mac_roman") if args else SAVED_AS[form](ACCENTED))
    data = opened(path, validation_split=0, dataset_args=args)
    assert spelled(data, data.dataset.train.tokens) == ACCENTED


@pytest.mark.parametrize("opening", ["BMW and Audi", "P1 is a point", "[Enter a king]", "1,2\n"])
def test_a_text_may_begin_as_another_format_does(tmp_path, opening):
    data = opened(written(tmp_path / "a.txt", opening + TEXT), validation_split=0)
    assert spelled(data, data.dataset.train.tokens) == opening + TEXT


def test_a_tokenizer_encodes_the_whole_text_and_adds_nothing(tmp_path):
    words, ids = [f"w{n}" for n in range(300)], np.random.default_rng(0).integers(0, 300, 200)
    tokenizer = language.word_tokenizer(tmp_path / "tokenizer.json", words)
    path = written(tmp_path / "a.txt", " ".join(words[n] for n in ids))
    data = opened(path, tokenizer=tokenizer, validation_split=0)
    assert data.dataset.train.tokens.tolist() == (ids + 3).tolist()
    assert data.spec.class_names == ("[UNK]", "[CLS]", "[SEP]", *words)


def test_a_test_file_is_read_in_the_training_vocabulary(book, tmp_path, capsys):
    data = opened(book, test_dataset=written(tmp_path / "more.txt", "g fed" * 4))
    assert spelled(data, whole(data.dataset.test).labels) == ("g fed" * 4)[1:17]
    assert "3 tokens" in capsys.readouterr().err
    with pytest.raises(UsageError, match="more.txt, line 2: 'Z' is not among the characters"):
        opened(book, test_dataset=written(tmp_path / "more.txt", "abc\nabZ" * 4))


@pytest.mark.parametrize(
    ("content", "others", "words"),
    [
        (b"abcdefgh", {}, "8 characters, and one window"),
        (b"abcdefghijklmnop", {}, "too short to hold out 0.1"),
        (b"a" * 100, {}, "one token over and over"),
        (b"abc " * 100 + b"\0", {}, "NUL bytes"),
        ("é\n".encode() * 10_000 + b"\xff", {}, "is not all utf-8"),
        (b"version https://git-lfs.github.com/spec/v1\n" * 4, {}, "Git LFS pointer"),
        (TEXT.encode(), {"label_column": "none"}, "--label_column does not apply to a corpus"),
        (TEXT.encode(), {"input_columns": "a"}, "does not apply to a corpus"),
        (TEXT.encode(), {"length_buckets": "4,8"}, "does not apply to a corpus"),
        (TEXT.encode(), {"split_seed": 1, "test_split": 0.1}, "does not apply to a corpus"),
        (TEXT.encode(), {"dataset_args": "header=no"}, "does not apply to a corpus"),
        (TEXT.encode(), {"tokenizer": "absent.json"}, "--tokenizer=absent.json cannot be read"),
        (TEXT.encode(), {"tokenizer": LANGUAGE}, "must be a tokenizer.json"),
        (TEXT.encode(), {"tokenizer": "t.json", "context": None}, "it needs --context"),
        (TEXT.encode(), {"dataset": "fashion_sample"}, "--context=8 does not apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(tmp_path, content, others, words):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        opened(tmp_path / "a.txt", **others)


def test_several_files_are_refused(book):
    written(book.with_name("other.txt"), TEXT)
    with pytest.raises(UsageError, match="has 2 files, and a corpus is one"):
        opened(book.parent)


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ({"resident_split": True, "towers": 2}, "--resident_split does not apply to a corpus"),
        ({"model": f"{LANGUAGE}:encoding"}, "`encode` would store every window"),
    ],
)
def test_what_would_copy_the_windows_is_refused(book, others, words):
    with pytest.raises(UsageError, match=words):
        trained_weights(**flags(book, **others))


@pytest.mark.parametrize(
    ("characters", "width"), [(200, 1), (300, 2), pytest.param(66_000, 4, marks=pytest.mark.slow)]
)
def test_the_device_holds_the_text_once_and_cuts_the_rows_that_the_host_would(
    tmp_path, characters, width
):
    codes = np.random.default_rng(0).permutation(characters) + 0xF0000
    path = written(tmp_path / "a.txt", "".join(map(chr, codes)))
    small = {"model": "gpt", "model_args": "layers=1,heads=1,width=2", "validation_split": 0}
    with open_experiment(Config(**flags(path, **small, eager=True))) as experiment:
        inputs, (window, _) = experiment.inputs, experiment.inputs.window(0)
        (held,) = inputs._variables.values()
        assert held.inputs.numpy().nbytes == characters * width
        rows = inputs.rows(window.replicas[0], window.cursor(window.first), 0)
    expected = codes[rows.ids.numpy()[:, None] + np.arange(9)] - 0xF0000
    assert np.array_equal(rows.examples.inputs, expected[:, :-1])
    assert np.array_equal(rows.examples.labels, expected[:, 1:])


def test_the_modes_that_read_on_the_host_give_the_same_weights(book):
    run = flags(book, batch_size=101)  # which runs past the last start
    expected = trained_weights(**run, input="resident")
    for mode in ("stream", "feed"):
        assert largest_difference(expected, trained_weights(**run, input=mode)) == 0


@pytest.mark.slow
def test_every_strategy_gives_the_same_weights(book):
    ordered = flags(book, reduce="ordered", batch_size=101)
    expected = trained_weights(**ordered, grad_accum=2)
    for way in ({}, {"strategy": "replicated"}, {"input": "feed", "strategy": "mirrored"}):
        assert largest_difference(expected, trained_weights(**ordered, towers=2, **way)) == 0


def test_the_validation_loss_is_the_mean_over_its_tokens(book):
    with open_experiment(Config(**flags(book))) as experiment:
        experiment.advance(6)
        (table,), found = experiment.network.values().values(), experiment.evaluate()
    ids = np.searchsorted(sorted(set(TEXT)), list(TEXT))[-math.ceil(50 / 8) * 8 - 1 :]
    expected = -log_softmax(table.astype(float), 1)[ids[:-1], ids[1:]].mean()
    assert found["validation"]["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_a_run_resumes_exactly_on_workers_and_notices_one_changed_character(book, tmp_path):
    run = flags(book, reduce="ordered", run_dir=tmp_path / "run")
    train(Config(**run, towers=2, stop_after=3))
    changed = written(tmp_path / "other.txt", TEXT[:200] + TEXT[201:199:-1] + TEXT[202:])
    assert TEXT[200] != TEXT[201]
    with pytest.raises(UsageError, match="different experiment"):
        train(Config(**run | {"dataset": changed}, towers=2))
    process = start(*as_argv(run), "--strategy=multi_worker", "--local_workers=2")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "resumed at step 3" in output, output
    assert "No text was sampled" not in output
    unbroken = trained_weights(**flags(book, reduce="ordered", grad_accum=2))
    assert largest_difference(saved_weights(tmp_path / "run"), unbroken) == 0


@pytest.mark.slow
def test_a_mask_on_token_0_is_refused(book, tmp_path):
    with pytest.raises(UsageError, match="a corpus has no padding: id 0 is"):
        train(Config(**flags(book, model_args="mask_zero=true", run_dir=tmp_path / "run")))
