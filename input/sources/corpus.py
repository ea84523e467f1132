"""Reads a plain text file as the corpus of a language model."""

import io
from pathlib import Path

from trainer.base import encoding
from trainer.base.console import plural, size
from trainer.base.errors import UsageError

from .. import vocabulary
from ..windows import Windows
from . import packed
from .assemble import LaidOut
from .request import Layout, Request, notify

_MOST_BYTES = 2_000_000_000


def is_asked_for(request: Request, like: Layout | None) -> bool:
    """Nothing in a file tells a corpus from a table with one column, so a flag does."""
    return vocabulary.is_corpus(like) if like else request.context is not None


def read(files: list[Path], request: Request, like: Layout | None) -> LaidOut:
    """With `like`, it is read for evaluation, in the tokens and the context of a training text."""
    _check(files, request)
    path, text = files[0], _text(files[0], request)
    if like:
        known, context = vocabulary.saved_in(like), like["inputs"]["shape"][0]
    elif request.tokenizer:
        known, context = vocabulary.Tokenizer(Path(request.tokenizer).expanduser()), request.context
    else:
        known, context = vocabulary.Characters.of(text), request.context
    tokens = known.encode(text, path)
    if len(tokens) <= context:
        raise UsageError(
            f"{path} has {len(tokens):,} {known.unit}, and one window with its labels takes "
            f"{context + 1:,}. Give more text, or train with a lower --context."
        )
    if len(known.tokens) < 2:
        raise UsageError(f"{path} is one token over and over. Check the file and any --tokenizer.")
    if not like:
        notify(
            f"{path} is read as one text of {len(tokens):,} {known.unit}, with a vocabulary of "
            f"{len(known.tokens):,}, in windows of {context:,}."
        )
    elif rest := (len(tokens) - 1) % context:
        notify(f"{path}: its last window is not full, which leaves out {plural(rest, 'token')}.")
    layout = known.layout() | {
        "inputs": {"shape": [context], "dtype": "int64"},
        "labels": "indices",
    }
    windows = Windows(tokens, context, overlapping=not like)
    return LaidOut(windows, class_names=known.tokens, name=request.dataset, layout=layout)


def _check(files: list[Path], request: Request) -> None:
    request.accept("a corpus", ("context", "tokenizer"), ("encoding",))
    for name in ("label_column", "length_buckets", "split_seed"):
        if getattr(request, name):
            raise UsageError(
                f"--{name} does not apply to a corpus, whose labels are the next tokens, whose "
                "windows have one length, and whose end is what is held out. Leave it out."
            )
    if len(files) > 1:
        raise UsageError(
            f"{request.dataset} has {len(files):,} files, and a corpus is one. Name it, or join "
            "them into one. A file of test text goes in --test_dataset."
        )


def _text(path: Path, request: Request) -> str:
    """With "\\n" for every kind of line ending, and with no byte-order mark."""
    plain = packed.plain(path)
    if plain.stat().st_size > _MOST_BYTES:
        raise UsageError(
            f"{path} has more than {size(_MOST_BYTES)} of text, and a corpus is held in memory. "
            "Use a part of it, or write a trainer.Split (docs/data.md)."
        )
    with plain.open("rb") as file:
        codec = encoding.encoding_of(file, path, request.dataset_args.get("encoding"))
        file.seek(0)
        try:
            text = io.TextIOWrapper(file, codec).read()
        except UnicodeError as error:
            raise UsageError(f"{path} is not all {codec}: {error}. {encoding.REMEDY}") from None
    if "\0" in text:
        raise UsageError(f"{path} has NUL bytes, so it is not plain text. {encoding.REMEDY}")
    return text.replace("\ufeff", "")  # Files that were joined end to end keep their marks.
