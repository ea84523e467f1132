"""Reads a pretrained language model's data: texts, conversations, or prompts with their answers."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import encoding
from trainer.base.console import plural
from trainer.base.errors import UsageError

from .. import chats, documents
from ..documents import Packed, Tokenized
from . import cache, corpus, formats, packed
from .assemble import LaidOut
from .request import Layout, Request, listed, notify

_RECORDS = ("jsonl", "ndjson", "parquet", "pq")
_COLUMNS = (("messages",), ("prompt", "completion"), ("prompt", "answer"), ("text",))
_AT_ONCE = 256  # texts that are tokenized in parallel
Record = tuple[str, Any]  # where it stands, and a text or a list of messages


def is_asked_for(files: list[Path], request: Request, like: Layout | None) -> bool:
    """One plain text is a corpus, unless the run was trained on documents."""
    if like:
        return like.get("format") == documents.FORMAT
    return bool(request.pretrained) and (len(files) > 1 or formats.suffix(files[0]) in _RECORDS)


def read(files: list[Path], request: Request, like: Layout | None) -> LaidOut:
    request.accept("documents", ("context", "input_columns"), ("encoding", "long", "template"))
    for name in ("label_column", "length_buckets"):
        if getattr(request, name):
            raise UsageError(
                f"--{name} does not apply to documents, which are packed. Leave it out."
            )
    if like:
        settings, context = like["formatter"], like["inputs"]["named"][documents.TOKENS]["shape"][0]
    else:
        settings, context = chats.settings_of(request.pretrained or ""), request.context
    if own := request.dataset_args.get("template"):
        settings = settings | {"template": Path(own).expanduser().read_text("utf-8-sig")}
    columns = request.input_columns or tuple((like or {}).get("columns", ()))
    cuts = (request.choice("long", ("cut", "refuse")) or (like or {}).get("long")) == "cut"

    def build(folder: Path) -> dict[str, Any]:
        records = (r for path in _chosen(files) for r in _records(path, request, columns))
        return _write(folder, records, chats.Formatter(settings), context, cuts)

    options = [settings, context, columns, cuts, request.dataset_args.get("encoding")]
    folder, found = cache.cached("documents", files, options, build)
    if not found["documents"]:
        raise UsageError(f"{request.dataset} has nothing to learn from. Check its files.")
    arrays = zip(Tokenized._fields, (np.uint32, np.bool_, np.int64), strict=True)
    text = Tokenized(*(np.memmap(folder / name, dtype, "r") for name, dtype in arrays))
    split = Packed(text, np.arange(len(text.ends)), context)
    count = plural(len(text.ends), "conversation" if found["are_chats"] else "text")
    notify(
        f"{request.dataset} has {count} "
        f"of {len(text.tokens):,} tokens, of which {found['learned']:,} are learned. They fill "
        f"{split.fill:.0%} of {plural(len(split), 'row')} of {context:,}."
    )
    if found["cut"]:
        notify(f"{found['cut']:,} conversations were cut to {context:,} tokens, or left out.")
    ids = {"shape": [context], "dtype": "int64"}
    layout = {
        "format": documents.FORMAT,
        "formatter": settings,
        "are_chats": found["are_chats"],
        "columns": list(columns),
        "long": "cut" if cuts else "refuse",
        "inputs": {"named": {documents.TOKENS: ids, documents.POSITIONS: ids}},
        "labels": "integers",
    }
    return LaidOut(split, name=request.dataset, layout=layout, files=files)


def _chosen(files: list[Path]) -> list[Path]:
    """Where there are files of records, others such as a README are not data."""
    if not (chosen := [path for path in files if formats.suffix(path) in _RECORDS]):
        return files
    if others := [path.name for path in files if path not in chosen]:
        notify(f"skipped, as neither JSON Lines nor Parquet: {listed(others, 4)}.")
    return chosen


def _write(
    folder: Path, records: Iterator[Record], formatter: chats.Formatter, context: int, cuts: bool
) -> dict[str, Any]:
    found, end = {"documents": 0, "learned": 0, "cut": 0, "are_chats": False}, 0
    records = iter(cache.progress(records, "Tokenizing", unit=" documents"))
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "is_learned").open("wb") as learned,
        (folder / "ends").open("wb") as ends,
    ):
        while some := list(itertools.islice(records, _AT_ONCE)):
            texts = iter(formatter.of_texts([each for _, each in some if isinstance(each, str)]))
            for where, content in some:
                is_chat = not isinstance(content, str)
                ids, is_learned = _of_chat(formatter, content, where) if is_chat else next(texts)
                if is_chat and len(ids) > context + 1:
                    if not cuts:
                        raise UsageError(
                            f"{where}: the conversation has {len(ids):,} tokens, and --context="
                            f"{context}. Raise that, or give --dataset_args=long=cut."
                        )
                    ids, is_learned = ids[: context + 1], is_learned[: context + 1]
                    found["cut"] += 1
                if count := int(is_learned[1:].sum()):
                    tokens.write(ids.astype(np.uint32).tobytes())
                    learned.write(is_learned.tobytes())
                    ends.write(np.int64(end := end + len(ids)).tobytes())
                    found["documents"] += 1
                    found["learned"] += count
                    found["are_chats"] |= is_chat
    return found


def _of_chat(
    formatter: chats.Formatter, messages: Any, where: str
) -> tuple[np.ndarray, np.ndarray]:
    if not formatter.has_template and not isinstance(messages, tuple):
        raise UsageError(
            f"{where}: the model has no chat template. Use one that is tuned for chat, or give "
            "--dataset_args=template=FILE.jinja."
        )
    try:
        return formatter.of_chat(messages)
    except ValueError as error:
        raise UsageError(f"{where}: {error}. Mend or remove that conversation.") from None


def _records(path: Path, request: Request, columns: tuple[str, ...]) -> Iterator[Record]:
    if formats.suffix(path) not in _RECORDS:
        yield str(path), "".join(corpus.blocks_of(path, request))
        return
    for where, row in _rows(path, request):
        if not isinstance(row, dict):
            raise UsageError(f"{where} is no JSON object. Write one a line.")
        names = columns or next((own for own in _COLUMNS if row.keys() >= set(own)), ())
        if not 0 < len(names) <= 2 or not row.keys() >= set(names):
            raise UsageError(
                f"{where} has {listed(row)}. It needs `text`, `messages`, or `prompt` and "
                "`completion`; or name a text, or a prompt and its answer, with --input_columns."
            )
        yield where, _content([row[name] for name in names], where)


def _content(values: list[Any], where: str) -> Any:
    """A text, or a list of messages. Those of a prompt and its answer as texts are a tuple."""
    if all(isinstance(value, str) for value in values):
        turns = zip(("user", "assistant"), values, strict=False)
        return tuple({"role": r, "content": c} for r, c in turns) if values[1:] else values[0]
    messages = [each for value in values for each in (value if isinstance(value, list) else [None])]
    if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
        raise UsageError(
            f"{where} has {values!r:.80}. Give texts, or lists of messages that each have a `role` "
            "and a `content`."
        )
    return messages


def _rows(path: Path, request: Request) -> Iterator[tuple[str, Any]]:
    plain = packed.plain(path)
    if formats.suffix(path) in ("parquet", "pq"):
        import pyarrow.parquet

        try:
            batches = pyarrow.parquet.ParquetFile(plain).iter_batches(_AT_ONCE)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield f"{path}, row {number:,}", row
        except pyarrow.ArrowException as error:
            raise UsageError(
                f"{path} cannot be read as Parquet ({error}). Copy it again."
            ) from None
        return
    with plain.open("rb") as file:
        codec = encoding.encoding_of(file, request.dataset_args.get("encoding"))
    number = 0
    try:
        with plain.open(encoding=codec) as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip("\ufeff \t\r\n"):
                    yield f"{path}, line {number:,}", json.loads(text)
    except ValueError as error:
        raise UsageError(
            f"{path}, at or after line {number:,}, is not JSON Lines in {codec} ({error}). Write "
            "one JSON object a line."
        ) from None
