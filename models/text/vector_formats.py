"""Parses GloVe's text format and word2vec's text and binary ones, a block of words at a time.

GloVe's format has no count, so an uncompressed file that was cut at the end of a line cannot be
told from a whole one.
"""

import io
import itertools
import re
import statistics
import warnings
from collections.abc import Iterator
from typing import IO

import numpy as np

from trainer import UsageError
from trainer.base.encoding import CODE_PAGES, UNICODE, encoding_of

Block = tuple[list[str], np.ndarray]

MIXED = "mixed"  # As an encoding: Unicode, and Windows-1252 for each word that is not.
_BLOCK_BYTES = _SAMPLE_BYTES = 1 << 22
_LONGEST_LINE = 1 << 20
_LONGEST_WORD = 1 << 12
_AGAIN = "Copy or download it again."
_NAME_IT = "name its encoding with --model_args=encoding=NAME."
_ASK = (
    f"Correct it, or {_NAME_IT} If most words are UTF-8, as where word2vec has cut long ones "
    f"inside a letter, give {MIXED}."
)
# A vocabulary shows its language well, so there is more to choose from than for a table.
_ENCODINGS = (*UNICODE, *CODE_PAGES, "cp1250", "cp1253", "cp1254")
_NUMBERS = re.compile(rb"[ \t][-+.0-9][-+.0-9eE \t]*")
_HEADER = re.compile(r"[ \t]*([0-9]{1,12})[ \t]+([1-9][0-9]{0,5})[ \t\r]*")
_GAP = re.compile(r"[ \t]+")
_FIRST_WORD = re.compile(r"[ \t]*([^ \t]+)(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)", re.I)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as errors="surrogateescape" leaves it
_OTHER_FORMATS = {
    (b"\xba\x16\x4f\x2f",): "is fastText's own binary model. Use its .vec file.",
    (b"\x93NUMPY",): "is a NumPy array, which has no words. Write a word and its numbers a line.",
    tuple(bytes([0x80, protocol]) for protocol in range(2, 6)): (
        "is a pickle, and those are never loaded. From gensim, write it with save_word2vec_format."
    ),
}


def find_encoding(file: IO[bytes], name: str, named: str | None) -> str:
    """The encoding that the user `named`, or else the one that chardet finds in the words."""
    parts: Iterator[bytes]
    if shape := _binary_shape(file, name):
        parts = ("\n".join(words).encode("latin-1") for words, _ in _binary(file, name, *shape))
    else:
        parts = iter(lambda: file.read(_SAMPLE_BYTES), b"")
    first = next((part for part in parts if not part.isascii() or b"\0" in part), b"")
    file.seek(0)
    words = io.BytesIO(_NUMBERS.sub(b"", first))  # Among numbers, it cannot tell the language.
    remedy = f"If it is not a GloVe or word2vec file, check the path. Otherwise {_NAME_IT}"
    if named == MIXED:
        return encoding_of(words, None, remedy, UNICODE)
    return encoding_of(words, named, remedy, _ENCODINGS)


def blocks(
    file: IO[bytes], name: str, notes: list[str], encoding: str, named: str | None
) -> Iterator[Block]:
    """Words and their float32 rows. What the user should know is added to `notes`."""
    is_guess = named is None and encoding not in UNICODE
    if is_guess:
        notes.append(f"{name} is not UTF-8, and is read as {encoding}.")
    shape = _binary_shape(file, name)
    found = _binary(file, name, *shape, encoding) if shape else _text(file, name, encoding, notes)
    for words, rows in found:
        if named == MIXED:
            words = [_as_western(word) if _STRAY_BYTE.search(word) else word for word in words]
        elif stray := next(filter(_STRAY_BYTE.search, words), None):
            raw = stray.encode(encoding if is_guess else "utf-8", "surrogateescape")
            raise UsageError(f"{name} has a word that is not {encoding}: {raw!r}. {_ASK}")
        elif is_guess and (other := _in_utf_8(words, encoding)):
            raise UsageError(f"{name} has {other!r} in UTF-8, and other words that are not. {_ASK}")
        yield words, rows


def _binary_shape(file: IO[bytes], name: str) -> tuple[int, int] | None:
    """The count and length of the vectors, or None for a text file."""
    start = file.read(1 << 16)
    file.seek(0)
    for magic, problem in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UsageError(f"{name} {problem}")
    first, _, rest = start.partition(b"\n")
    header = _HEADER.fullmatch(first.decode("latin-1"))
    return (int(header[1]), int(header[2])) if header and _is_binary(rest, int(header[2])) else None


def _in_utf_8(words: list[str], encoding: str) -> str | None:
    """A word that is good UTF-8. One word cut inside a letter makes UTF-8 look like a code page."""
    again = (w.encode(encoding).decode(errors="surrogateescape") for w in words if not w.isascii())
    return next(itertools.filterfalse(_STRAY_BYTE.search, again), None)


def _is_binary(body: bytes, dim: int) -> bool:
    fields = body.lstrip().partition(b"\n")[0].split()
    if len(fields) > dim and all(_NUMBER.fullmatch(f.decode("latin-1")) for f in fields[-dim:]):
        return False
    # A text file with a bad first row must get the text's message.
    return bool(_CONTROL.search(body)) or not body.partition(b" ")[2][: 4 * dim].isascii()


def _as_western(word: str) -> str:
    """Its bytes as Windows-1252. The checksum in a run's checkpoints depends on the result."""
    raw = word.encode(errors="surrogateescape")
    return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in raw)


def _binary(
    file: IO[bytes], name: str, count: int, dim: int, encoding: str = "latin-1"
) -> Iterator[Block]:
    """A record is a word, a space, `dim` floats and, from some writers, a newline."""
    offset, size, done, buffer = len(file.readline()), 4 * dim, 0, b""
    while done < count:
        place = f"vector {done + 1:,} of {count:,}, at byte {offset:,}"
        if len(buffer) > _LONGEST_WORD + size:
            raise UsageError(f"{name} is damaged: {place}, has no word. {_AGAIN}")
        if not (more := file.read(_BLOCK_BYTES)):
            raise UsageError(f"{name} is cut short in {place}. {_AGAIN}")
        buffer, at, parts = buffer + more, 0, []
        words: list[str] = []
        while done + len(words) < count:
            gap = buffer.find(b" ", at, at + _LONGEST_WORD)
            if gap < 0 or gap + 1 + size > len(buffer):
                break
            words.append(buffer[at:gap].lstrip(b"\r\n").decode(encoding, "surrogateescape"))
            at = gap + 1 + size
            parts.append(buffer[gap + 1 : at])
        rows = np.frombuffer(b"".join(parts), "<f4").reshape(-1, dim)
        # Bytes that are out of step, or of another type, soon give an enormous number.
        if (bad := np.flatnonzero(~(np.abs(rows) < 1e15).all(axis=1))).size:
            raise UsageError(
                f"{name}: vector {done + bad[0] + 1:,} ({words[bad[0]][:40]!r}) is not finite or "
                f"is huge, so the file is damaged or not of float32. {_AGAIN}"
            )
        yield words, rows
        offset, done, buffer = offset + at, done + len(words), buffer[at:]
    if (buffer + file.read(1 << 10)).strip():
        raise UsageError(
            f"{name} goes on at byte {offset:,}, after the {count:,} vectors that its first line "
            f"promises. {_AGAIN}"
        )


def _text(file: IO[bytes], name: str, encoding: str, notes: list[str]) -> Iterator[Block]:
    if "\0" in file.read(1 << 16).decode(encoding, "replace").partition("\n")[0]:
        raise UsageError(
            f"{name} is not a GloVe or word2vec file, or a SavedModel. Check the path."
        )
    file.seek(0)
    promised, dim, done, last = None, 0, 0, 0
    for lines in _lines(io.TextIOWrapper(file, encoding, "surrogateescape"), name, notes):
        last = lines[-1][0]
        if not dim and (header := _HEADER.fullmatch(lines[0][1])):
            promised, dim, lines = int(header[1]), int(header[2]), lines[1:]
        dim = dim or _usual_dim(lines, name)
        done += len(lines)
        if lines:
            yield _quickly(lines, dim) or _carefully(lines, dim, name)
    if promised is not None and promised != done:
        remedy = f"It is cut short. {_AGAIN}" if done < promised else "Correct that line."
        raise UsageError(
            f"{name} ends at line {last:,} with {done:,} vectors, and its first line promises "
            f"{promised:,}. {remedy}"
        )


def _lines(text: IO[str], name: str, notes: list[str]) -> Iterator[list[tuple[int, str]]]:
    """Blocks of the lines that are not blank, with their numbers."""
    number, rest = 1, ""
    while True:
        try:
            more = text.read(_BLOCK_BYTES)
        except UnicodeError:
            raise UsageError(
                f"{name} cannot be decoded after line {number:,}. Copy it again, or {_NAME_IT}"
            ) from None
        if number == 1 and not rest:
            more = more.removeprefix("\N{BYTE ORDER MARK}")
        if not more and rest.strip():
            notes.append(f"{name} has no line end after line {number:,}: it may be cut short.")
        *lines, rest = (rest + (more or "\n")).split("\n")
        if filled := [(n, line) for n, line in enumerate(lines, number) if line.strip(" \t")]:
            yield filled
        number += len(lines)
        if len(rest) > _LONGEST_LINE:
            raise UsageError(
                f"{name}, line {number:,}, has more than {_LONGEST_LINE:,} characters, so it is "
                "no word vector. Check the path."
            )
        if not more:
            return


def _usual_dim(lines: list[tuple[int, str]], name: str) -> int:
    """The commonest count of numbers at the end of the first lines."""
    counts = []
    for _, line in lines[:100]:
        fields = _GAP.split(line.strip(" \t"))[:0:-1]
        counts.append(len(list(itertools.takewhile(_NUMBER.fullmatch, fields))))
    if not (dim := statistics.mode(counts)):
        raise UsageError(
            f"{name} does not hold word vectors: line {lines[0][0]:,} is {lines[0][1][:60]!r}. "
            "Each line needs a word and then numbers like -0.25, with spaces or tabs between them."
        )
    return dim


def _quickly(lines: list[tuple[int, str]], dim: int) -> Block | None:
    """The block by NumPy's parser, or None if any line is unusual."""
    pairs = [_FIRST_WORD.findall(line)[0] for _, line in lines]
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = np.loadtxt([rest for _, rest in pairs], np.float32, comments=None, ndmin=2)
    except ValueError:
        return None
    if rows.shape != (len(lines), dim) or not np.isfinite(rows).all():
        return None
    return [word for word, _ in pairs], rows


def _carefully(lines: list[tuple[int, str]], dim: int, name: str) -> Block:
    """Halves the block until the unusual lines stand alone, as one is slow to parse."""
    if len(lines) > 1:
        halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
        left, right = (_quickly(half, dim) or _carefully(half, dim, name) for half in halves)
        return left[0] + right[0], np.concatenate([left[1], right[1]])
    number, line = lines[0]
    fields = _GAP.split(line.strip(" \t"))
    if len(fields) == dim and line[0] in " \t":  # some files have a vector for the space itself
        fields.insert(0, " ")
    word, numbers = fields[:-dim], fields[-dim:]
    # A word may hold spaces, but numbers among its parts mean a row that is too long.
    extra = [bool(_NUMBER.fullmatch(part)) for part in word[1:]]
    if not word or any(extra[-1:]) or sum(extra) >= dim:
        raise UsageError(
            f"{name}, line {number:,}: {fields[0][:40]!r} has {len(fields) - 1} values, not {dim}. "
            "If the file is cut short, copy or download it again; otherwise correct the line."
        )
    for field in numbers:
        if not _NUMBER.fullmatch(field) or not abs(float(field)) < np.finfo(np.float32).max.item():
            raise UsageError(
                f"{name}, line {number:,}: {field[:40]!r} is not a finite number, and {dim} must "
                "follow the word. Correct or delete the line."
            )
    return [" ".join(word)], np.array([numbers], np.float32)
