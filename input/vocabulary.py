"""Turns text into token ids and back, by characters or by a `tokenizers` file."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

FORMAT = "corpus"  # in a data set's layout
FILES = _TOKENIZER, _CHARACTERS = "tokenizer.json", "characters.json"  # one is in an export
_BLOCK_CHARACTERS, _OVERLAP = 1 << 20, 1000


class Characters:
    """A letter and its accent are one character, though macOS may save them as two."""

    unit = "characters"

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tuple(tokens)

    @classmethod
    def of(cls, blocks: Iterable[str]) -> "Characters":
        return cls(sorted(set().union(*(unicodedata.normalize("NFC", each) for each in blocks))))

    def encode_blocks(self, blocks: Iterable[str], where: object) -> Iterator[np.ndarray]:
        """The tokens of one text that comes in blocks of whole lines."""
        line = 1
        for block in blocks:
            yield self.encode(block, where, line)
            line += block.count("\n")

    def encode(self, text: str, where: object, first_line: int = 1) -> np.ndarray:
        """`where` names the text in a message."""
        text = unicodedata.normalize("NFC", text)
        table = np.full(0x110000, -1, np.int32)
        table[list(map(ord, self.tokens))] = np.arange(len(self.tokens))
        ids = np.empty(len(text), id_type(self.tokens))
        for start in range(0, len(text), _BLOCK_CHARACTERS):
            block = text[start : start + _BLOCK_CHARACTERS].encode("utf-32-le", "surrogatepass")
            found = table[np.frombuffer(block, "<u4")]
            if found.min() < 0:
                position = start + int(found.argmin())
                line = text.count("\n", 0, position) + first_line
                raise UsageError(
                    f"{where}, line {line:,}: {text[position]!r} is not among the characters of "
                    "the text that was trained on. Replace it, or train with a --tokenizer."
                )
            ids[start : start + len(found)] = found
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.tokens[number] for number in ids)

    def layout(self) -> dict[str, Any]:
        return {"format": FORMAT, "class_names": list(self.tokens)}


class Tokenizer:
    unit = "tokens"

    def __init__(self, definition: str | Path) -> None:
        """`definition` is a tokenizer.json, or its content."""
        try:
            import tokenizers
        except ImportError:
            raise UsageError(
                "A tokenizer needs more packages: `pip install 'tf-towers[hf]'`."
            ) from None
        is_file = isinstance(definition, Path)
        try:
            text = definition.read_text("utf-8-sig") if isinstance(definition, Path) else definition
            tokenizer = tokenizers.Tokenizer.from_str(text)
            # A file made for a model's inputs would cut the corpus to that model's length.
            tokenizer.truncation = tokenizer.padding = None
            self.definition, self._compiled = tokenizer.to_str(), tokenizer.compile()
        except (OSError, ValueError) as error:
            name = f"--tokenizer={definition}" if is_file else "The run's tokenizer"
            raise UsageError(
                f"{name} cannot be read ({error}). It must be a tokenizer.json of the "
                "`tokenizers` library."
            ) from None
        last = max(self._compiled.get_vocab().values(), default=0)
        self.tokens = tuple(self._compiled.id_to_token(n) or "" for n in range(last + 1))

    def encode(self, text: str, where: object) -> np.ndarray:
        try:
            encoding = self._compiled.encode(text, add_special_tokens=False)
        except Exception as error:  # the library raises plain Exceptions
            raise UsageError(
                f"{where}: the tokenizer cannot encode it ({error}). Use one that suits this text."
            ) from None
        return np.from_dlpack(encoding.ids_dlpack).astype(id_type(self.tokens))

    def encode_each(self, texts: list[str], with_special: bool) -> list[np.ndarray]:
        """`with_special` adds the tokens that the model expects around a text."""
        encodings = self._compiled.encode_batch(texts, add_special_tokens=with_special)
        return [np.array(each.ids, np.uint32) for each in encodings]

    def encode_blocks(self, blocks: Iterable[str], where: object) -> Iterator[np.ndarray]:
        """The tokens of one text that comes in blocks of whole lines.

        A block is encoded after the end of the one before, whose tokens are then left out. If that
        changes them, the two blocks are joined.
        """
        before, text, ids = "", "", self.encode("", where)
        for block in blocks:
            tail = (before + text)[-_OVERLAP:]
            known, both = self.encode(tail, where), self.encode(tail + block, where)
            if np.array_equal(both[: len(known)], known):
                yield ids
                before, text, ids = tail, block, both[len(known) :]
            else:
                text += block
                ids = self.encode(before + text, where)[len(self.encode(before, where)) :]
        yield ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(list(ids), skip_special_tokens=False)

    def layout(self) -> dict[str, Any]:
        return {"format": FORMAT, "class_names": list(self.tokens), "tokenizer": self.definition}


Vocabulary = Characters | Tokenizer


def is_corpus(layout: Mapping[str, Any] | None) -> bool:
    return layout is not None and layout.get("format") == FORMAT


def saved_in(layout: Mapping[str, Any]) -> Vocabulary:
    """The vocabulary of a corpus, which run.json holds in its layout."""
    if "tokenizer" in layout:
        return Tokenizer(layout["tokenizer"])
    return Characters(layout["class_names"])


def files_of(layout: Mapping[str, Any]) -> dict[str, str]:
    """By name, what the user of an export needs to make token ids. Empty unless it is a corpus."""
    if not is_corpus(layout):
        return {}
    if "tokenizer" in layout:
        return {_TOKENIZER: layout["tokenizer"]}
    return {_CHARACTERS: json.dumps(layout["class_names"])}


def id_type(tokens: Sequence[str]) -> np.dtype:
    return np.min_scalar_type(len(tokens) - 1)
