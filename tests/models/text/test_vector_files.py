"""Word vectors as people have them give the same table, or a message with the place."""

import bz2
import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from trainer.models.text import sources, vector_files, vector_formats

from trainer import UsageError

WORDS = ["7", ",", '"', "#tag", "café", "a\xa0b", "nan", "the"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)
HEADER = b"8 3\n"


def text(words=WORDS, table=TABLE):
    lines = (f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, table, strict=True))
    return "".join(lines).encode()


def binary(words=WORDS, table=TABLE, end=b"\n"):
    records = (w.encode() + b" " + row.tobytes() + end for w, row in zip(words, table, strict=True))
    return b"%d %d\n" % table.shape + b"".join(records)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "vectors").write_bytes(content)
        return vector_files.read(sources.find(str(path))[1], **options)

    return read


SAME = {
    "word2vec text": HEADER + text().replace(b"\n", b" \n"),
    "binary": binary(),
    "binary with no newlines": binary(end=b""),
    "crlf": (HEADER + text()).replace(b"\n", b"\r\n"),
    "cr": (HEADER + text()).replace(b"\n", b"\r"),
    "bom": b"\xef\xbb\xbf" + HEADER + text(),
    "utf-16": text().decode().encode("utf-16"),
    "utf-16 with no mark": text().decode().encode("utf-16-be"),
    "utf-32": text().decode().encode("utf-32"),
    "latin-1": text().decode().encode("latin-1"),
    "binary in latin-1": binary().replace(b"\xc3\xa9 ", b"\xe9 ").replace(b"a\xc2\xa0", b"a\xa0"),
    "tabs": text().replace(b" ", b"\t"),
    "aligned": b" " + text().replace(b" ", b"   ").replace(b"\n", b"\n "),
    "blank lines": b"\n" + HEADER + text().replace(b"\n", b"\n\n"),
    "no last newline": text()[:-1],
    "gzip": gzip.compress(binary()),
    "bzip2": bz2.compress(text()),
    "zip": zipped({"v/v.bin": binary(), "README": "x", "__MACOSX/v/._v.bin": "x"}),
    "tar": tarred("./v.txt", text()),
}


@pytest.mark.parametrize("block", [7, 1 << 22])
@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_vectors(read, form, block, monkeypatch):
    clean = read(text())
    monkeypatch.setattr(vector_formats, "_BLOCK_BYTES", block if "word2vec" in form else block + 99)
    found = read(SAME[form])
    assert found.words == WORDS
    assert np.array_equal(found.table, TABLE)
    assert found.checksum == clean.checksum


@pytest.mark.parametrize("seed", range(10))
def test_random_tables_survive_both_formats(read, seed):
    random = np.random.default_rng(seed)
    words = [f"{'é' * random.integers(3)}{n}" for n in range(random.integers(1, 40))]
    table = random.normal(0, 10.0 ** random.integers(-6, 3), (len(words), random.integers(2, 9)))
    table = table.astype(np.float32)
    for content in (text(words, table), binary(words, table)):
        found = read(content)
        assert found.words == words
        assert np.array_equal(found.table, table)


def test_words_may_hold_spaces_even_on_the_first_line(read):
    words = [". . .", "at name@domain.com", "2 cats", "\x85", " ", *WORDS[:3]]
    found = read(text(words))
    assert found.words == words
    assert np.array_equal(found.table, TABLE)


@pytest.mark.parametrize("encoding", ["cp1251", "gbk", "utf-8"])
def test_a_named_encoding_is_used_for_text_and_for_binary(read, encoding):
    words = ["да", "нет", *WORDS[:4], *WORDS[6:]]
    for content in (text(words), binary(words)):
        for word in words[:2]:
            content = content.replace(word.encode(), word.encode(encoding))
        found = read(content, encoding=encoding)
        assert (found.words, found.checksum) == (words, read(text(words)).checksum)


def test_a_named_encoding_must_exist_and_fit(read):
    with pytest.raises(UsageError, match="encoding=klingon is not one"):
        read(text(), encoding="klingon")


VOCABULARIES = {
    "cp1252": "de la le et les à des en du un été être très où ça même déjà après année",
    "cp1250": "i w nie na się z że do to jest być już może był także który część więc wśród",
    "cp1251": "и в не на что он как это было только человек время жизнь сказал",
    "cp1253": "και το να του της με που την από για είναι στην δεν αλλά",  # noqa: RUF001
    "cp1254": "ve bir bu için ile çok değil olduğu karşı şey aynı başka nasıl ışık",  # noqa: RUF001
}


def written(form, words, encoding, dim=300):
    """With long rows, after five words of ASCII."""
    names = [f"w{n}_" for n in range(5 + len(words))]
    content = form(names, np.random.default_rng(0).normal(size=(len(names), dim)).astype("f"))
    for name, word in zip(names[5:], words, strict=True):
        content = content.replace(name.encode(), word.encode(encoding, "surrogateescape"))
    return content


@pytest.mark.parametrize("encoding", VOCABULARIES)
@pytest.mark.parametrize("form", [text, binary])
def test_a_code_page_is_found_in_the_words(read, form, encoding, capsys):
    words = VOCABULARIES[encoding].split()
    assert read(written(form, words, encoding)).words[5:] == words
    assert f"is read as {encoding}" in capsys.readouterr().err


@pytest.mark.parametrize("form", [text, binary])
def test_a_code_page_is_found_after_blocks_of_ascii(read, form, monkeypatch):
    for name in ("_BLOCK_BYTES", "_SAMPLE_BYTES"):
        monkeypatch.setattr(vector_formats, name, 2000)
    assert read(written(form, ["café"], "cp1252")).words[5:] == ["café"]


def test_ascii_is_not_taken_for_a_code_page(read, capsys):
    assert read(b"good 1 2\nbad 3 4\n").encoding == "utf-8"
    assert not capsys.readouterr().err


@pytest.mark.parametrize("named", [None, "utf-8"])
@pytest.mark.parametrize("language", VOCABULARIES)
@pytest.mark.parametrize("form", [text, binary])
def test_utf_8_with_a_cut_word_is_asked_about(read, form, language, named):
    words = VOCABULARIES[language].split()
    content = written(form, ["д\udcd0", *words], "utf-8")
    with pytest.raises(UsageError, match=r"--model_args=encoding=NAME.*give mixed"):
        read(content, encoding=named)
    assert read(content, encoding="mixed").words[6:] == words


def test_in_a_mixed_file_stray_bytes_change_only_their_own_words(read):
    content = b"it\x92s 1 2\ncaf\xc3\xa9 3 4\n\xd0\xb4\xd0 5 6\n\x81 7 8\n"
    assert read(content, encoding="mixed").words == ["it\u2019s", "café", "\xd0\xb4\xd0", "\x81"]
    assert read(SAME["utf-16"], encoding="mixed").words == WORDS


def test_a_binary_file_of_mostly_zeros_is_not_taken_for_utf_16(read):
    table = np.eye(8, 3, dtype=np.float32)
    assert np.array_equal(read(binary(table=table)).table, table)


def test_repeats_and_a_missing_line_end_are_told_from_the_cache_too(tmp_path, capsys):
    (path := tmp_path / "v.txt").write_bytes(b"a 1 2\nb 3 4\na 5 6\nc 7 8")
    for _ in range(2):
        assert vector_files.read(path).table.tolist() == [[1, 2], [3, 4], [7, 8]]
        told = capsys.readouterr().err
        assert "repeats 'a'" in told
        assert "no line end after line 4" in told


def test_the_first_vectors_of_a_member(read):
    archive = zipped({"glove.50d.txt": text(), "glove.100d.txt": text(table=2 * TABLE)})
    assert np.array_equal(read(archive, member="glove.100d.txt", most=3).table, 2 * TABLE[:3])
    with pytest.raises(UsageError, match=r"Did you mean glove\.50d\.txt"):
        read(archive, member="glove.50.txt")
    with pytest.raises(UsageError, match="member=x is for archives"):
        read(text(), member="x")


def test_a_binary_file_cut_anywhere_is_refused_with_the_place(read):
    whole = binary(end=b"")
    for size in range(len(HEADER) + 8, len(whole), 5):
        with pytest.raises(UsageError, match=r"cut short in vector \d of 8, at byte \d+"):
            read(whole[:size])


BAD = {
    "line 8: 'the' has 2 values, not 3": text().rsplit(b" ", 1)[0],
    "line 9: 'x' has 4 values, not 3": text() + b"x 1 2 3 4\n",
    "line 9: 'x' has 7 values, not 3": text() + b"x 1 2 3 y 4 5 6\n",
    "line 2: 'x' has 2 values, not 3": HEADER + b"x 1 2\n" + text(),
    "line 9: 'nan' is not a finite number": text() + b"x 1 nan 3\n",
    "line 9: '1e99' is not a finite number": text() + b"x 1 1e99 3\n",
    "line 9: '1,5' is not a finite number": text() + b"x 1 1,5 3\n",
    "ends at line 9 with 8 vectors, and its first line promises 9": b"9 3\n" + text(),
    "goes on at byte": binary().replace(HEADER, b"7 3\n"),
    "vector 1 .* is not finite": binary(table=TABLE * np.float32("nan")),
    "not of float32": binary(table=np.random.default_rng(0).normal(size=(8, 3))),
    "does not hold word vectors: line 1": text().replace(b" ", b","),
    "has no vectors": b"",
    "pickle": pickle.dumps({"the": [1.0]}),
    "fastText's own": b"\xba\x16\x4f\x2f" + bytes(60),
    "not a GloVe or word2vec file": bytes(60),
    "more than 1,048,576 characters": b"x" * (1 << 21),
    "damaged or cut short": gzip.compress(text())[:-20],
    r"damaged or cut short \(File is not a zip": zipped({"v.txt": text()})[:-30],
    "holds a.txt, b.txt. Choose": zipped({"a.txt": text(), "b.txt": text()}),
    "outside its own folder": tarred("../v.txt", text()),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_with_its_fault(read, message):
    with pytest.raises(UsageError, match=message) as error:
        read(BAD[message])
    assert "vectors" in str(error.value)


def test_real_files_agree_with_plain_readers(shared_data):
    folder = shared_data / "vectors"
    with zipfile.ZipFile(folder / "glove.6B.50d.10k.zip") as archive:
        glove = archive.read("glove.6B.50d.10k.txt")
    fasttext = (folder / "lee_fasttext.vec").read_bytes().partition(b"\n")[2]
    for name, body in {"glove.6B.50d.10k.zip": glove, "lee_fasttext.vec": fasttext}.items():
        lines, found = (
            [line.split() for line in body.splitlines()],
            vector_files.read(folder / name),
        )
        assert found.words == [line[0].decode() for line in lines]
        assert np.array_equal(found.table, np.float32([list(map(float, f[1:])) for f in lines]))
    found = vector_files.read(folder / "euclidean_vectors.bin")
    assert found.table.shape == (2747, 10)
    assert binary(found.words, found.table, b"") == (folder / "euclidean_vectors.bin").read_bytes()


def test_english_vectors_in_latin_1_give_the_same_words(read, shared_data):
    with zipfile.ZipFile(shared_data / "vectors" / "glove.6B.50d.10k.zip") as archive:
        lines = archive.read("glove.6B.50d.10k.txt").decode().splitlines(keepends=True)
    content = "".join(line for line in lines if max(line) <= "\xff")
    assert not content.isascii()
    assert read(content.encode("latin-1")).checksum == read(content.encode()).checksum


def test_damaged_json_in_the_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    (tmp_path / "vectors").write_bytes(text())
    first = vector_files.read(tmp_path / "vectors")
    (stored,) = (tmp_path / "cache").rglob("*.json")
    stored.write_bytes(stored.read_bytes()[:-20])
    again = vector_files.read(tmp_path / "vectors")
    assert (again.words, again.checksum) == (first.words, first.checksum)
