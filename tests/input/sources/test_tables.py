import csv
import gzip
import io
import json
import random
import zipfile

import numpy as np
import pytest
from trainer.input.sources import Request, layout, open_inputs, text_files

from trainer.base.errors import UsageError

TEXTS = [
    "Why is the sky blue?",
    "Café prices, in Zürich",
    'He said "no" twice',
    "NA",
    "Swim; then rest | repeat",
    "line one\nline two",
    "What is 1,234 times 2?",
    "Is it safe to eat snow",
]
TARGETS = [1, 0, 0, 1, 0, 0, 1, 0]
HEADER = ["qid", "question_text", "target"]
ROWS = [[f"q{i}", text, y] for i, (text, y) in enumerate(zip(TEXTS, TARGETS, strict=True))]


def table(rows, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows(rows)
    return out.getvalue()


CLEAN = table([HEADER, *ROWS])
SAME = {
    "clean": CLEAN,
    "semicolons": table([HEADER, *ROWS], delimiter=";"),
    "tabs": table([HEADER, *ROWS], delimiter="\t"),
    "pipes": table([HEADER, *ROWS], delimiter="|"),
    "sep line": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "all quoted": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaced": "".join(", ".join(table([[c]])[:-1] for c in r) + "\n" for r in [HEADER, *ROWS]),
    "spaced but for quotes": table(
        [r[0], *(f" {c}" for c in r[1:])] for r in [HEADER, *ROWS]
    ).replace('," ', ',"'),
    "bom": CLEAN.encode("utf-8-sig"),
    "latin-1": CLEAN.encode("latin-1"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Questions of May\n\n" + CLEAN,
    "padded title": "Questions,,\nExported,today,\n,,\n" + CLEAN,
    "title as wide as the table": "Exported on Monday, 3 May, by Ann\n" + CLEAN,
    "empty rows": table([HEADER, [], *ROWS[:3], ["", "", ""], *ROWS[3:], [], [" "]]),
    "header spelling": table([["QID", " Question Text", "Target "], *ROWS]),
    "header again": table([HEADER, *ROWS[:4], HEADER, *ROWS[4:]]),
    "no header": table([row[1:] for row in ROWS]),
    "pandas index": table([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "trailing separator": table([[*row, ""] for row in [HEADER, *ROWS]]),
    "empty first column": table([["", *row] for row in [HEADER, *ROWS]]),
    "float labels": table([HEADER, *([*row[:2], float(row[2])] for row in ROWS)]),
    "word labels": table([HEADER, *([*row[:2], ["no", "yes"][row[2]]] for row in ROWS)]),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def new_rows(path, trained, **flags):
    like = json.loads(json.dumps(layout(trained)))
    split = open_inputs(Request(str(path), **flags), like)
    return split.take(np.arange(len(split)))


@pytest.mark.parametrize("variant", SAME)
def test_messy_files_read_as_the_clean_one(variant, write, load, every):
    inputs, labels = every(load(write(SAME[variant], "DATA.CSV")).train)
    assert inputs.dtype == object and inputs.tolist() == TEXTS
    assert labels.dtype == np.int64 and labels.tolist() == TARGETS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "q9,one, two,1\n", "line 11 has 4 cells"),
        (CLEAN + "q9,cut short\n", "line 11 has 2 cells"),
        (CLEAN + 'q9,"never closed,1\nq10,next,0\n', "line 11: a quoted cell"),
        (CLEAN + "q9,no label,\n", "line 11, column target: the value is missing"),
        (CLEAN + "q9,odd label,yes\n", "line 11, column target: 'yes' is not"),
        (CLEAN + "q9,far label,255\n", "line 11: the label 255 is out of range"),
        (CLEAN + "Total,,3\n", "line 11: the last row, 'Total'"),
        (CLEAN.encode() * 100 + b"q9,caf\xe9,1\n", "line 1,001 is not utf-8"),
        (b"text,label\n" + bytes(range(1, 256)), "encoding=NAME"),
        ("text,label\na b,spam\nc d,Spam\n", "two spellings"),
        ("text,label\n" + "a,0\nb,1\n" * 9 + "c,1.5\n", "line 20: the label 1.5 is a fraction"),
        (
            "May, June\nv1,v2\n" + "".join(f"{'ab'[i % 2]},no. {i}\n" for i in range(20)),
            "line 2: only this example",
        ),
        ("text,label\n,0\n,1\n", "column text is empty"),
        ("a,b,label\n1,2,0\n3,NaN,1\n", "line 3, column b: the value is missing"),
        ("a,b,label\n1,2,0\n3,1e60,1\n", "dtype=float64"),
        ("a;label\n1,234;0\n5,678;1\n", "decimal=comma"),
        ("a;label\n1,5;0\n2.5;1\n", "line 3, column a: '2.5' does not have the decimal comma"),
        ("a,b,c\n1,2,0\n3,4,1\n", "--label_column"),
        ("a,a,label\n1,2,0\n3,4,1\n", "two columns called 'a'"),
        ("town,age,label\nRome,2,0\nOslo,4,1\n", "--input_columns"),
        ("one,two\nthree,four\n", "header=true"),
        ("text,label\n", "no rows under it"),
        ("\n\n", "no rows"),
        ("", "is empty"),
        ('{"text": "a", "label": 1}\n', "is JSON"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and "\n" not in value else "",
)
def test_flaws_are_named(content, message, write, refusal):
    told = refusal(write(content))
    assert message in told and "data.csv" in told


@pytest.mark.parametrize(
    "content",
    [
        "a,b,label\n1234.5,-2,0\n0.25,3e2,1\n",
        "a;b;label\n1234,5;-2;0\n0,25;300;1\n",
        "a;b;label\n1.234,5;\u22122;0\n0,25;300;1\n",
        'a,b,label\n"1,234.5",-2,0\n.25,300,1\n',
        "a\tb\tlabel\n1\u00a0234,5\t-2\t0\n0,25\t300\t1\n",
        "# a b label\n1234.5  -2 0\n  0.25 300 1\n",
        "id,a,b,label\n7,1234.5,-2,false\n8,0.25,300,true\n",
    ],
)
def test_spellings_of_numbers(content, write, load, every):
    inputs, labels = every(load(write(content)).train)
    assert inputs.dtype == np.float32
    assert (inputs.tolist(), labels.tolist()) == ([[1234.5, -2], [0.25, 300]], [0, 1])


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_csv_module_writes_comes_back(seed, write, load, every):
    draw = random.Random(seed)
    pieces = ["word", " ", ",", ";", "\t", "|", '"', "\n", "é", "NA", "1", "\\", "'", "\u2028"]
    texts = ["".join(draw.choices(pieces, k=draw.randint(0, 9))) for _ in range(60)]
    rows = [[text, draw.choice(["ham", "spam"])] for text in texts]
    content = table([["text", "label"], *rows], delimiter=draw.choice(",;\t|"))
    dataset = load(write(content.encode(draw.choice(["utf-8", "utf-16"]))))
    inputs, labels = every(dataset.train)
    assert [[x, dataset.class_names[y]] for x, y in zip(inputs, labels, strict=True)] == rows


def test_quotes_in_a_tsv_swallow_no_rows(write, load, every):
    texts = ['"an opening quote', "between them", 'a closing one"', "the last one"]
    content = "".join(f"{['ham', 'spam'][i % 2]}\t{text}\n" for i, text in enumerate(texts))
    assert every(load(write(content, "messages")).train).inputs.tolist() == texts


def test_apostrophes_are_no_quotes_and_the_cache_s_path_is_no_pattern(
    write, load, every, monkeypatch, tmp_path
):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "job=[1]"))
    texts = ["'tis true", "the dogs'", "'quoted'", "plain", "a\\b", "more"]
    content = "text,label\n" + "".join(f"{text},{i % 2}\n" for i, text in enumerate(texts))
    assert every(load(write(content)).train).inputs.tolist() == texts


def test_a_label_called_y_is_not_a_header(write, load):
    assert len(load(write("y,good film\nn,bad film\ny,fine\nn,dull\n")).train) == 4


def test_the_options_settle_what_is_ambiguous(write, load, every):
    path = write('1,234:"a \\"b\\"":x\n5,678:c:y\n'.encode("cp1251"))
    options = {"separator": ":", "decimal": "comma", "header": False, "quotes": "backslash"}
    options |= {"encoding": "cp1251", "dtype": "float64"}
    dataset = load(path, input_columns=("1", "2"), label_column="3", dataset_args=options)
    inputs = every(dataset.train).inputs
    assert inputs["1"].tolist() == [[1.234], [5.678]] and inputs["2"].tolist() == ['a "b"', "c"]


def test_quantities_are_regression_targets(write, load, every, refusal):
    assert every(load(write("a,target\n1,0.1\n2,7\n")).train).labels.tolist() == [0.1, 7]
    prices = write("a,target\n1,250000\n2,310000\n")
    assert "labels=regression" in refusal(prices)
    dataset = load(prices, dataset_args={"labels": "regression"})
    assert not dataset.class_names and every(dataset.train).labels.dtype.kind == "f"


def test_a_test_file_keeps_the_training_classes(write, load, every, refusal):
    train = write("text,label\na b,cat\nc d,dog\ne f,emu\n", "a.csv")
    dataset = load(train, test_dataset=str(write("label;text\nemu;g h\ndog;i j\n", "b.csv")))
    assert every(dataset.test).labels.tolist() == [2, 1]
    told = refusal(train, test_dataset=str(write("text,label\nk l,cat\nm n,fox\n", "c.csv")))
    assert "c.csv, line 3: the label 'fox'" in told
    assert "no labels" in refusal(train, test_dataset=str(write("text\nk l\n", "d.csv")))


def test_shards_and_archives(write, load, every, tmp_path):
    write("text,label\na b,dog\n", "train-1.csv")
    write("text,label\nc d,cat\ne f,dog\n", "train-2.csv")
    write("text,label\ng h,cat\n", "test.csv")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in tmp_path.glob("*.csv"):
            archive.write(path, f"data/{path.name}")
    for dataset in (load(tmp_path / "*.csv"), load(tmp_path / "all.zip")):
        inputs, labels = every(dataset.train)
        assert (inputs.tolist(), labels.tolist()) == (["a b", "c d", "e f"], [1, 0, 1])
        assert len(dataset.test) == 1


def test_a_flaw_in_a_later_shard_is_placed_there(write, refusal, tmp_path):
    write("a,label\n1,0\n2,1\n", "part1.csv")
    for content, message in [
        ("a,label\n\n3,255\n", "part2.csv, line 3: the label 255"),
        ("a,label\n3,cat\n", "part2.csv, line 2: the columns are not of the same kinds"),
    ]:
        write(content, "part2.csv")
        assert message in refusal(tmp_path / "part*.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_few_signs_do_not_mislead_about_the_encoding(encoding, write, load, every):
    path = write("text;label\n£5;1\n€6;0\n".encode(encoding))
    assert every(load(path).train).inputs.tolist() == ["£5", "€6"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("как дела сегодня", "cp1251"), ("東京の天気は晴れです", "sjis"), ("今天天气很好", "gbk")],
)
def test_other_scripts_are_not_read_as_western_ones(text, encoding, write, load, every):
    path = write(f"text,label\n{text},1\nplain,0\n".encode(encoding))
    assert every(load(path).train).inputs.tolist() == [text, "plain"]


def test_new_rows_get_the_training_order_of_columns(write, load):
    trained = load(write("a,b,label\n1,2,0\n3,4,1\n"))
    for content in ("b,note,a\n6,x,5\n", "5,6\n", "a,b,label\n5,6,?\n"):
        inputs, labels = new_rows(write(content, "new.csv"), trained)
        assert inputs.tolist() == [[5, 6]] and labels is None
    with pytest.raises(UsageError, match="has no 'b'"):
        new_rows(write("a,c\n5,6\n", "new.csv"), trained)


@pytest.mark.parametrize("texts", [["Hello, world"], ['"Quoted', "a, b", "c, d", "12"]])
def test_new_text_can_be_one_example_a_line(texts, write, load):
    path = write("\n".join(texts), "new.txt")
    assert new_rows(path, load(write(CLEAN))).inputs.tolist() == texts


def test_new_rows_for_a_model_whose_file_had_no_header(write, load):
    trained = load(write("ham,a b\nspam,c d\nham,e f\nspam,g h\n"))
    for content in ("text,id\ni j,7\n", "label,words\nham,i j\n", "ham,i j\n", "i j\n"):
        assert new_rows(write(content, "new.csv"), trained).inputs.tolist() == ["i j"]
    with pytest.raises(UsageError, match="line 1 has 1 cell"):
        new_rows(write("i j\nk, l\n", "new.csv"), trained)


def test_a_changed_file_is_read_again(write, load, every):
    for text in ("first", "other"):
        assert every(load(write(f"text,label\n{text},0\nb,1\n")).train).inputs[0] == text


def test_an_endless_line_is_refused(write, refusal, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE", 1000)
    assert "line 2 is over the limit" in refusal(write("text,label\n" + "a" * 5000))


def test_the_sms_collection(real_data, load, every):
    path = real_data / "sms" / "SMSSpamCollection"
    dataset = load(path)
    inputs, labels = every(dataset.train)
    assert (len(inputs), labels.sum(), dataset.class_names) == (5574, 747, ("ham", "spam"))
    assert inputs.tolist() == [line[:-1].split("\t")[1] for line in path.open(encoding="utf-8")]


def test_one_sms_file_can_test_the_other(real_data, load):
    sms = real_data / "sms"
    test = load(sms / "SMSSpamCollection", test_dataset=str(sms / "spam.csv")).test
    assert (len(test), test.all_labels().sum()) == (5572, 747)


def test_the_sms_collection_as_downloaded(real_data, load, every, capsys):
    inputs, labels = every(load(real_data / "sms" / "spam.csv").train)
    assert (len(inputs), labels.sum()) == (5572, 747)
    assert "50 rows run on into unnamed columns" in capsys.readouterr().err
    assert inputs[95].endswith('FML, PO Box 5249, MK17 92H. 450Ppw 16"')
