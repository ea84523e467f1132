"""Texts and conversations for a pretrained model: their tokens, their packing and their files."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from trainer.input import vocabulary
from trainer.input.documents import Packed, Tokenized
from trainer.input.loading import open_data
from trainer.input.sources import corpus

from tests.models import tiny_hub
from trainer import Config, UsageError

pytestmark = pytest.mark.usefixtures("in_tmp")
TEXTS = ["one", "two words", "and three more"]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def opened(dataset, **flags):
    if not Path("tiny").exists():
        tiny_hub.save(Path("tiny"), "llama")
    return open_data(Config(model="tiny", dataset=dataset, **{"validation_split": 0} | flags))[1]


def lines(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def learned(split):
    """Each document's labels as text, with `_` where nothing is learned."""
    inputs, labels = split.take(np.arange(len(split)))
    pieces = np.split(labels.ravel(), np.flatnonzero(inputs["positions"].ravel() == 0))
    texts = ("".join("_" if n < 0 else tiny_hub.WORDS[n] for n in piece) for piece in pieces)
    return sorted(text for text in texts if text.strip("_"))


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_pair_of_tokens_once_and_wastes_little(seed):
    random, context = np.random.default_rng(seed), 16
    ends = np.cumsum(random.integers(2, 40 if seed % 2 else 12, 200))
    text = Tokenized(np.arange(ends[-1]), random.random(ends[-1]) < 0.7, ends)
    split = Packed(text, np.arange(200), context)
    inputs, labels = split.take(np.arange(len(split)))
    wanted = np.setdiff1d(np.flatnonzero(text.is_learned), [0, *ends])
    assert sorted(labels[labels >= 0]) == wanted.tolist() and split.fill > 0.95
    assert (labels - inputs["tokens"])[labels >= 0].tolist() == [1] * len(wanted)
    goes_on = inputs["positions"][:, 1:] > 0
    assert (np.diff(inputs["tokens"])[goes_on] == 1).all()
    assert not np.isin(inputs["tokens"][:, 1:][goes_on], ends).any()


def as_folder():
    Path("texts").mkdir()
    for number, text in enumerate(TEXTS):
        Path(f"texts/{number}.txt").write_text(text, ("utf-8", "utf-8-sig", "utf-16")[number])
    return "texts"


def as_parquet():
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": TEXTS}), "data.parquet")
    return "data.parquet"


def as_windows_saves_it():
    text = "\r\n\r\n".join(json.dumps({"text": text}) for text in TEXTS)
    Path("data.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    return "data.jsonl.gz"


@pytest.mark.parametrize("save", [as_folder, as_parquet, as_windows_saves_it])
def test_texts_are_the_same_in_any_form(save):
    assert learned(opened(save()).dataset.train) == sorted(f"{text[1:]}<end>" for text in TEXTS)


def test_only_the_answers_of_a_conversation_are_learned():
    turns = [{"role": "system", "content": "s"}, *chat("ab", "c", "d", "ef", "unanswered")]
    assert learned(opened(lines([{"messages": turns}])).dataset.train) == [
        "_" * 7 + "c<end>____ef<end>"
    ]
    rows = lines([{"q": "ab", "a": "c"}], "pairs.jsonl")
    assert learned(opened(rows, input_columns="q,a").dataset.train) == ["____c<end>"]
    Path("tiny/tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert learned(opened(rows, input_columns="q,a").dataset.train) == ["_c<end>"]
    with pytest.raises(UsageError, match="no chat template"):
        opened("data.jsonl")


def test_whole_documents_are_held_out():
    texts = ["x" + letter * 30 for letter in "abcdefgh"]
    data = opened(lines({"text": text} for text in texts), context=8, validation_split=0.25)
    train, held = (
        set("".join(learned(s))) & set("abcfgh")
        for s in (data.dataset.train, data.dataset.validation)
    )
    assert len(data.dataset.validation.documents) == 2 and not train & held


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"body": "a"}], {}, "line 1 has body. It needs `text`"),
        ([{"text": "a"}, {"text": None}], {}, "line 2 has \\[None\\]"),
        ([{"messages": chat("a")}], {}, "role 'assistant'"),
        ([{"messages": [{"from": "human"}]}], {}, "`role` and a `content`"),
        ([{"messages": chat("a" * 9, "b")}], {"context": 8}, "has 14 tokens.*long=cut"),
        ([{"messages": chat("a" * 9, "b")}], {"context": 8, "dataset_args": "long=cut"}, "nothing"),
        ([["a"]], {}, "no JSON object"),
        ([{"text": "a"}], {"validation_split": 0.1}, "too few documents"),
        ([{"text": "a"}], {"tokenizer": "other.json"}, "has its own"),
    ],
)
def test_mistakes_are_named(rows, flags, message):
    with pytest.raises(UsageError, match=message):
        opened(lines(rows), **flags)


def test_a_template_runs_in_a_sandbox():
    Path("own.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(UsageError, match="template fails.*unsafe"):
        opened(lines([{"messages": chat("a", "b")}]), dataset_args="template=own.jinja")


def test_a_long_text_has_the_tokens_that_it_would_have_whole(monkeypatch):
    merges = [("\n", "\n"), ("a", "\n"), ("a\n", "b")]
    words = ["a", "b", "\n", *("".join(pair) for pair in merges)]
    model = tokenizers.models.BPE({word: n for n, word in enumerate(words)}, merges)
    tokenizers.Tokenizer(model).save("tokenizer.json")
    text = "".join(np.random.default_rng(0).choice([*"ab\n"], 3000))
    Path("book.txt").write_text(text)
    monkeypatch.setattr(corpus, "_BLOCK_CHARACTERS", 50)
    for tokenizer in "tokenizer.json", None:
        flags = {"dataset": "book.txt", "tokenizer": tokenizer, "validation_split": 0}
        found = open_data(Config(model="gpt", **flags))[1].dataset.train.tokens
        known = (
            vocabulary.Tokenizer(Path(tokenizer)) if tokenizer else vocabulary.Characters("\nab")
        )
        assert isinstance(found, np.memmap) and np.array_equal(found, known.encode(text, ""))
