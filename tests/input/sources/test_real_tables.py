"""Tables with categories, gaps and dates, in every format, as a run's data."""

import calendar
import datetime
import itertools
import json
import math
import random

import numpy as np
import pandas as pd
import pytest
from trainer.input import dates, loading, sources, table_features
from trainer.input.modes import one_hot
from trainer.input.sources import text_files

from tests.support import largest_difference
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.serving import date_ops

OWN = "tests.toys:mixed"


def people(rows=60):
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "PassengerId": np.arange(rows) + 1,
            "Survived": draw.integers(2, size=rows),
            "Name": [f'Smith, Mr. "No" {row}' for row in range(rows)],
            "Sex": draw.choice(["male", "female"], rows),
            "Age": np.where(np.arange(rows) % 7, draw.integers(1, 80, rows), np.nan),
            "Ticket": [f"PC {row}" if row % 4 == 0 else str(1000 + row) for row in range(rows)],
            "Alone": draw.random(rows) < 0.5,
            "Port": draw.choice(np.array(["S", "C", None]), rows),
            "Sailed": pd.Timestamp("1912-04-01")
            + pd.to_timedelta(draw.integers(99, size=rows), "D"),
        }
    )


@pytest.fixture
def opened(tmp_path):
    def opened(data, model="mlp", **flags):
        if isinstance(data, str) and "\n" in data:
            (path := tmp_path / "data.csv").write_text(data)
            data = str(path)
        return loading.open_data(Config(model=model, dataset=data, **flags))[1]

    return opened


def new_rows(path, data):
    layout = json.loads(json.dumps(data.layout))
    split = sources.open_inputs(sources.Request(str(path)), layout)
    return table_features.as_in_training(split, layout).take(np.arange(len(split)))


def test_statistics_come_from_the_training_split_alone(opened, every, load, tmp_path):
    text = "size,town,label\n" + "".join(
        f"{'' if i % 9 == 4 else 1e9 + i * i},t{i % 12},{i % 2}\n" for i in range(20)
    )
    data = opened(text, test_split=0.5)
    cells = load(tmp_path / "data.csv", test_split=0.5, table_inputs="features")
    train = every(cells.train).inputs
    towns = sorted(set(train["text:town"]))
    assert len(towns) < 12
    for split in ("train", "test"):
        raw = every(getattr(cells, split)).inputs
        scaled = (raw["numbers"] - np.nanmean(train["numbers"])) / np.nanstd(train["numbers"])
        flags = [np.isnan(scaled)] * bool(np.isnan(train["numbers"]).any())
        wanted = np.hstack([np.nan_to_num(scaled), *flags, raw["text:town"][:, None] == towns])
        np.testing.assert_allclose(every(getattr(data.dataset, split)).inputs, wanted, atol=1e-6)


@pytest.mark.parametrize("form", ["tsv", "parquet", "jsonl", "xlsx", "frame", "pair", "function"])
def test_every_format_gives_what_the_csv_gives(form, opened, every, tmp_path, capsys):
    frame, path, flags = people(), tmp_path / f"data.{form}", {"label_column": "Survived"}
    wanted = opened(frame.to_csv(index=False), **flags)
    told = capsys.readouterr().err
    assert "columns Name, Ticket: not used" in told and "not used: PassengerId" in told
    assert all(name in told for name in ("column Sex", "column Age", "column Port", "Sailed: a"))
    given = str(path)
    if form == "tsv":
        frame.to_csv(path, sep="\t", na_rep="NA", date_format="%d.%m.%Y", decimal=",")
    elif form == "parquet":
        frame.astype({"Sex": "category"}).sample(frac=1).sort_index().to_parquet(path)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    elif form == "xlsx":
        frame.to_excel(path, index=False, startrow=2, startcol=1)
    elif form == "function":
        frame.to_parquet(path)
        code = f"import pandas\ndef rows(): return pandas.read_parquet({given!r})"
        (tmp_path / "mine.py").write_text(code)
        given = f"{tmp_path}/mine.py:rows"
    else:
        given = frame if form == "frame" else (frame.drop(columns="Survived"), frame["Survived"])
    found = opened(given, **({} if form == "pair" else flags))
    for left, right in zip(every(found.dataset.train), every(wanted.dataset.train), strict=True):
        np.testing.assert_array_equal(left, right)
    new = new_rows(tmp_path / "data.csv", found).inputs
    np.testing.assert_array_equal(new, every(wanted.dataset.train).inputs)


def test_gaps_in_json_and_amounts_as_accountants_write_them(opened, every, tmp_path):
    rows = [{"a": value, "label": i % 2} for i, value in enumerate([-1200.5, math.nan, 3, -4])]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    wanted = every(opened('a,label\n"($1,200.50)",0\n,1\n$3,0\n4-,1\n').dataset.train).inputs
    assert every(opened(str(tmp_path / "a.jsonl")).dataset.train).inputs.tolist() == wanted.tolist()


def test_a_workbook_with_several_tables_needs_the_sheet(opened, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Read me": ["Made in May"]}).to_excel(book, sheet_name="Notes", index=False)
        people(30).to_excel(book, sheet_name="May")
    assert opened(str(path), label_column="Survived").examples == 30
    with pd.ExcelWriter(path, mode="a") as book:
        people(40).to_excel(book, sheet_name="June")
    with pytest.raises(UsageError, match="sheets May, June"):
        opened(str(path), label_column="Survived")
    assert opened(str(path), label_column="Survived", dataset_args={"sheet": "june"}).examples == 40


def test_files_like_those_of_uci_adult(opened, every, tmp_path):
    def rows(count, end):
        jobs, incomes = ["Private", "?", "State-gov"], ["<=50K", ">50K"]
        return "".join(
            f"{20 + i}, {jobs[i % 3]}, {i * 977}, {incomes[i % 2]}{end}\n" for i in range(count)
        )

    (test := tmp_path / "adult.test").write_text("|1x3 Cross validator\n" + rows(12, ".") + "\n")
    data = opened(rows(30, ""), label_column="4", test_dataset=str(test))
    assert data.spec.class_names == ("<=50K", ">50K") and data.spec.input_shape == (5,)
    for held, trained in zip(every(data.dataset.test), every(data.dataset.train), strict=True):
        np.testing.assert_array_equal(held, trained[:12])


def test_whole_prices_are_quantities_and_pixels_share_one_scale(opened, every):
    pixels = np.random.default_rng(0).integers(256, size=(40, 64)) * (np.arange(64) > 3)
    frame = pd.DataFrame(pixels).add_prefix("pixel").assign(value=np.arange(40) * 1100 + 52000)
    data = opened(frame.to_csv(index=False), label_column="value")
    inputs, labels = every(data.dataset.train)
    np.testing.assert_allclose(inputs, pixels / 255, rtol=1e-6)
    assert data.spec.num_classes is None and labels.tolist() == frame["value"].tolist()


def test_an_own_model_still_gets_raw_numbers(opened, every, capsys):
    data = opened("day,size,label\n20240101,1.5,0\n20240103,2,1\n", OWN)
    assert every(data.dataset.train).inputs.tolist() == [[20240101, 1.5], [20240103, 2]]
    assert "float32 cannot hold 20240101" in capsys.readouterr().err
    frame = pd.DataFrame({"a": [1.0, 5.0], "label": [0, 1]})
    assert every(opened(frame, OWN).dataset.train).inputs.tolist() == [[1, 0], [5, 1]]
    named = opened("a,town,label\n1,x,0\n5,y,1\n", OWN, input_columns="a,town")
    assert every(named.dataset.train).inputs["a"].tolist() == [[1], [5]]
    gaps = opened("a,b,label\n1,,0\n5,2,1\n", OWN)
    assert every(gaps.dataset.train).inputs.tolist() == [[-1, 0, 1], [1, 0, 0]]


def test_names_that_inputs_have_too_are_not_taken_for_the_label(opened):
    rows = "".join(f"{i}.5,{i % 3},{i},{'ab'[i % 2]}\n" for i in range(12))
    with pytest.raises(UsageError, match="--label_column"):
        opened("x,y,z,gesture\n" + rows)
    assert opened("x,y,z,class\n" + rows).layout["label"] == "class"
    rows = "".join(f"{i % 2},{'ab'[i % 2]},{'cd'[i % 2]},{i}\n" for i in range(12))
    with pytest.raises(UsageError, match="--label_column"):
        opened("survived,class,sex,age\n" + rows)


def test_a_mostly_empty_comment_is_not_the_only_input(opened):
    rows = "".join(f"{i},{i * i},{'check this' * (i == 3)},{i % 2}\n" for i in range(12))
    assert opened("a,b,comment,label\n" + rows, OWN).layout["columns"] == ["a", "b", "comment"]


@pytest.mark.parametrize("gap", ["NA", "?", "", "None"])
def test_a_gap_among_labels_is_no_class(gap, opened):
    text = f"a,label\n1,yes\n2,no\n3,{gap}\n4,yes\n"
    with pytest.raises(UsageError, match="line 4, column label: the value is missing"):
        opened(text)
    data = opened(text, dataset_args={"unlabelled": "skip"})
    assert (data.examples, data.spec.class_names) == (3, ("no", "yes"))


@pytest.mark.parametrize(
    "words", [["none", "mild", "severe"], ["NA", "EU", "AS", "SA"], ["+", "-"]]
)
def test_classes_that_look_like_gaps_stay(words, opened):
    text = "a,label\n" + "".join(f"{i},{word}\n" for i, word in enumerate(words * 2))
    assert set(opened(text).spec.class_names) == set(words)


def test_several_label_columns_in_several_files(opened, every, tmp_path):
    (tmp_path / "part1.csv").write_text("a,kind,weight\n1,dog,1.5\n2,emu,2.5\n")
    (tmp_path / "part2.csv").write_text("weight,kind,a\n3.5,cat,3\n")
    data = opened(str(tmp_path / "part*.csv"), label_column="kind,weight")
    labels = every(data.dataset.train).labels
    assert (labels["kind"].tolist(), labels["weight"].tolist()) == ([1, 2, 0], [1.5, 2.5, 3.5])
    assert data.spec.label_classes == {"kind": ("cat", "dog", "emu")}


def test_each_of_several_label_columns_is_asked_about(opened):
    text = "a,age,code\n" + "".join(f"0.5,{i % 30},{i % 3}\n" for i in range(90))
    with pytest.raises(UsageError, match=r"column age: its 30 .* classes=A\+B"):
        opened(text, label_column="age,code")
    data = opened(text, label_column="age,code", dataset_args="classes=code")
    assert data.spec.label_classes == {"code": ("0", "1", "2")}
    with pytest.raises(UsageError, match="label columns has no 'a'"):
        opened(text, label_column="age,code", dataset_args="classes=a")


def test_new_rows_may_have_gaps_and_unseen_categories(opened, tmp_path, capsys):
    data = opened("a,town,label\n1,x,0\n3,y,1\n")
    (new := tmp_path / "new.csv").write_text("town,a,label\nz,,\n,3,1\ny,1e9,0\n")
    assert new_rows(new, data).inputs.tolist() == [[0, 0, 0], [1, 0, 0], [10, 0, 1]]
    assert "none of its categories: 'z'" in capsys.readouterr().err


def as_an_export_does(texts, day_first):
    codes = np.asarray(texts, f"U{date_ops.WIDTH}").view(np.uint32).reshape(len(texts), -1)
    return date_ops.of_codes(np, np.where(codes < 128, codes, 0).astype(float), day_first)


@pytest.fixture(params=[dates.of_texts, as_an_export_does])
def read(request):
    return request.param


@pytest.mark.parametrize("seed", range(3))
def test_an_export_reads_every_date_as_training_does(seed):
    draw, texts = random.Random(seed), []
    days = "%Y-%m-%d", "%Y/%-m/%-d", "%-d.%-m.%Y", "%m/%d/%y", "%d-%m-%y", "%d-%b-%y", "%-d. %B %Y"
    days += "%b. %-d, %Y", "%a %-dth %b %Y", "%A, %B %d %y", "%y-%m-%d", "%d/%b/%Y", "%B %-d, %Y"
    times = "", "T%H:%M:%SZ", " %-I:%M %p", ", %I.%M%p", " at %H:%M:%S.%f +0100", " %H:%M PMT"
    for _ in range(1000):
        moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(draw.uniform(0, 30_000))
        texts.append(moment.strftime(draw.choice(days) + draw.choice(times)))
    for day_first in (False, True):
        found, wanted = as_an_export_does(texts, day_first), dates.of_texts(texts, day_first)
        differs = ~np.isclose(found, wanted, 0, 1e-9, equal_nan=True).all(1)
        assert not list(itertools.compress(texts, differs))
        assert np.isnan(wanted).mean() < 0.25


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%a, %d %b %Y %H:%M",
        "%B %d, %Y %H:%M",
        "%A, %B %d, %Y at %I:%M:%S.%f\u202f%p",
        "Mardi, %d %B %Y %I:%M%p CET",
        "%Y-%m-%d %H:%M:%S America/Juneau",
        "%Y-%m-%dT%H:%M AMT",
        "%d.%m.%Y %H.%M.%S",
    ],
)
def test_dates_agree_with_the_standard_library(spelling, read):
    draw, zero = random.Random(0), datetime.datetime(1970, 1, 1)
    moments = [zero + datetime.timedelta(minutes=draw.randrange(50_000_000)) for _ in range(200)]
    texts = [moment.strftime(spelling) for moment in moments]
    found = read(texts, spelling.startswith("%d"))
    days = [(moment - zero) / datetime.timedelta(days=1) for moment in moments]
    np.testing.assert_allclose(found[:, 0], days, rtol=1e-12)
    weekdays = [math.sin(math.tau * (moment.weekday() - 3) / 7) for moment in moments]
    np.testing.assert_allclose(found[:, 3], weekdays, atol=1e-9)


def test_months_dotted_hours_and_days_that_no_calendar_has(read):
    def days(*texts):
        return read(texts, False)[:, 0]

    months = "2015-03", "2015/03", "3/2015", "March 2015", "Mar-2015"
    assert set(days(*months)) == {np.datetime64("2015-03-01").astype(float)}
    assert days("1/1/70 6:00 p.m.", "1/1/70 12:00 A.M.", "1/1/70 24:00").tolist() == [0.75, 0, 1]
    assert np.isnan(days("1/1/70 25:00", "1/1/70 1:60", "18.00.00", "2015-13", "5/7", "")).all()
    for year, month, day in itertools.product(
        (1900, 2000, 2023, 2024), range(1, 13), range(28, 33)
    ):
        is_day = day <= calendar.monthrange(year, month)[1]
        assert np.isnan(days(f"{year}-{month}-{day}")[0]) != is_day


def test_the_order_of_day_and_month_is_not_guessed(opened, every):
    rows = [("01/02/2024", "2024-02-01"), ("03/01/2024", "2024-01-03"), ("", "")]
    slashed, iso = (
        "day,label\n" + "".join(f"{r[i]},{n % 2}\n" for n, r in enumerate(rows)) for i in (0, 1)
    )
    with pytest.raises(UsageError, match="dates=dmy"):
        opened(slashed)
    found = every(opened(slashed, dataset_args={"dates": "dmy"}).dataset.train).inputs
    np.testing.assert_array_equal(found, every(opened(iso).dataset.train).inputs)
    compact = every(opened(iso.replace("-", "")).dataset.train).inputs
    np.testing.assert_array_equal(found, compact[:, 1:])


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("a,label\n1,0\n,1\n", {"table_inputs": "raw"}, "line 3, column a: the value is missing"),
        ("a,label\n1,0\n2,1\n3,0\n4 kg,1\n", {}, "line 5, column a: '4 kg' is not"),
        ("a,label\n1,0\n2,1\n", {"dataset_args": {"dates": "dmy"}}, "no effect"),
        ("a,label\n1,0\n2,1\n", {"dataset_args": {"categories": "label"}}, "not among the inputs"),
        ("a,label\n1,0\n2,1\n", {"dataset_args": {"sheet": "x"}}, "does not apply"),
        ("text,label\n" + "".join(f"t {i},{i % 2}\n" for i in range(30)), {}, "text_classifier"),
        ("fashion_sample", {"table_inputs": "features"}, "is not a table"),
    ],
)
def test_refusals(text, flags, message, opened):
    with pytest.raises(UsageError, match=message):
        opened(text, **flags)


@pytest.mark.parametrize("seed", range(5))
def test_rows_and_lines_do_not_depend_on_the_blocks(
    seed, tmp_path, load, every, refusal, monkeypatch
):
    draw = random.Random(seed)
    pieces = ["word", " ", ",", '"', "\n", "é"]
    texts = ["a" + "".join(draw.choices(pieces, k=draw.randint(0, 6))) for _ in range(1200)]
    content = pd.DataFrame({"text": texts, "label": np.arange(1200) % 2}).to_csv(index=False)
    monkeypatch.setattr(text_files, "MAX_LINE", draw.randint(100, 900))
    (path := tmp_path / "data.csv").write_text(content + '\n5" disk,1\n,\ntext,label\n')
    assert every(load(path).train).inputs.tolist() == [*texts, '5" disk']
    line = content.count("\n") + 1
    for flaw in ("b,x\n", '"b,0\n"c",1\n', "b\n"):
        path.write_text(content + flaw + "c,0\n")
        assert f"line {line:,}" in refusal(path)


@pytest.mark.parametrize("numbers", [["x"], []])
def test_resident_categories_are_kept_as_positions_and_train_alike(numbers, monkeypatch):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"x": draw.normal(size=90), "label": np.arange(90) % 2})
    frame["a"] = [f"a{row % 30}" if row < 80 else f"rare{row}" for row in range(90)]
    frame["b"] = draw.choice(np.array(["p", "q", None]), 90)
    frame, weights = frame[[*numbers, "a", "b", "label"]], []
    monkeypatch.setattr(one_hot, "_LEAST_CELLS", 1)
    for mode in ("feed", "resident"):
        with open_experiment(Config(model="mlp", dataset=frame, input=mode, towers=2)) as run:
            run.advance(4)
            weights.append(run.weights())
    (held, *_) = run.inputs._variables.values()
    assert [v.shape[1] for v in held.inputs.values()] == [len(numbers), 2]
    assert largest_difference(*weights) < 1e-6
