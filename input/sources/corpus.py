"""Reads a plain text file as the corpus of a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import encoding
from trainer.base.console import plural
from trainer.base.errors import UsageError

from .. import hub, vocabulary
from ..windows import Windows
from . import cache, packed
from .assemble import LaidOut
from .request import Layout, Request, notify

_BLOCK_CHARACTERS = 1 << 20


def is_asked_for(request: Request, like: Layout | None) -> bool:
    """Nothing in a file tells a corpus from a table with one column, so a flag does."""
    return vocabulary.is_corpus(like) if like else request.context is not None


def read(files: list[Path], request: Request, like: Layout | None) -> LaidOut:
    """With `like`, it is read for evaluation, in the tokens and the context of a training text."""
    _check(files, request)
    path = files[0]
    if like:
        known, context = vocabulary.saved_in(like), like["inputs"]["shape"][0]
    elif request.tokenizer or request.pretrained:
        own = request.pretrained and hub.file(request.pretrained, "tokenizer.json")
        known = vocabulary.Tokenizer(own or Path(request.tokenizer or "").expanduser())
        context = request.context
    else:
        known, context = vocabulary.Characters.of(blocks_of(path, request)), request.context
    tokens = _tokens(path, request, known)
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


def _tokens(path: Path, request: Request, known: vocabulary.Vocabulary) -> np.ndarray:
    """Those of a long text are made once, and are then read from the cache as they are needed."""
    pieces = known.encode_blocks(blocks_of(path, request), path)
    dtype = vocabulary.id_type(known.tokens)
    if packed.plain(path).stat().st_size <= 4 * _BLOCK_CHARACTERS:
        return np.concatenate([np.zeros(0, dtype), *pieces])

    def build(folder: Path) -> dict[str, Any]:
        with cache.progress(None, f"Tokenizing {path.name}", unit="B") as bar:
            cache.write(folder / "tokens", (each.tobytes() for each in pieces), 0, path, bar)
        return {}

    options = known.layout(), request.dataset_args.get("encoding")
    return np.memmap(cache.cached("corpus", [path], options, build)[0] / "tokens", dtype, "r")


def blocks_of(path: Path, request: Request) -> Iterator[str]:
    """Whole lines, with "\\n" for every kind of line ending, and with no byte-order mark."""
    plain = packed.plain(path)
    with plain.open("rb") as file:
        codec = encoding.encoding_of(file, request.dataset_args.get("encoding"))
    try:
        with plain.open(encoding=codec) as text:
            while block := text.read(_BLOCK_CHARACTERS) + text.readline():
                if "\0" in block:
                    raise UsageError(
                        f"{path} has NUL bytes, so it is not plain text. {encoding.REMEDY}"
                    )
                yield block.replace("\ufeff", "")  # Files that were joined keep their marks.
    except UnicodeError as error:
        raise UsageError(f"{path} is not all {codec}: {error}. {encoding.REMEDY}") from None
