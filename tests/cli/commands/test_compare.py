import csv
import json
import re
from pathlib import Path

import pytest
from scipy import stats

from tests.sweeps.fake_run import write_run
from trainer.cli.main import main


@pytest.fixture
def compare(in_tmp, capsys):
    """Compares all the folders there are. Gives the JSON, with the printed text under `text`."""

    def run(*argv, code=0):
        folders = sorted(path.name for path in in_tmp.iterdir() if path.is_dir())
        assert main(["compare", *folders, "--output=out.json", *argv]) == code
        text = "".join(capsys.readouterr())
        found = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else {}
        return found | {"text": text}

    return run


def seeds(name, finals, **flags):
    for seed, final in enumerate(finals):
        write_run(f"{name}{seed}", flags | {"seed": seed}, [0.1, 0.95, final])


def flags_of(result):
    return [group["flags"] for group in result["groups"]]


def test_seeds_are_pooled_and_only_the_flags_that_differ_are_shown(compare):
    low, high = [0.60, 0.62, 0.65], [0.80, 0.81, 0.85]
    seeds("a", low, steps=30, model_args="hidden=8,dropout=0.1", strategy="towers")
    seeds("b", high, steps=30, model_args="dropout=0.1,hidden=64", strategy="replicated",
          pack_bytes=0)  # fmt: skip
    result = compare()
    assert flags_of(result) == [
        {"model_args.hidden": "64", "strategy": "replicated"},
        {"model_args.hidden": "8", "strategy": "towers"},
    ]
    figures = result["groups"][0]["figures"]
    margin = stats.sem(high) * stats.t.ppf(0.975, 2)
    assert figures["final"] == pytest.approx({"mean": 0.82, "ci95": margin, "n": 3})
    assert figures["best"]["mean"] == 0.95
    assert f"0.8200 ± {margin:.4f}" in result["text"]
    assert result["lead"]["within_noise"] is False


@pytest.mark.parametrize(
    ("other", "within", "told"),
    [
        ([0.58, 0.66, 0.60], True, "within noise"),
        ([0.5], None, "One seed cannot tell"),
        ([0.60, 0.62, 0.65], True, "tie"),
    ],
)
def test_the_lead_is_weighed_against_noise(compare, other, within, told):
    seeds("a", [0.60, 0.62, 0.65], ema=0.9)
    seeds("b", other, ema=0.5)
    result = compare()
    assert result["lead"]["within_noise"] is within
    assert told in result["text"]


def test_ranking_is_on_validation_data_then_test_then_training(compare):
    write_run("a", {"ema": 0.1}, test=[0.9], validation=[0.6])
    write_run("b", {"ema": 0.2}, test=[0.5], validation=[0.7])
    result = compare()
    assert (result["split"], flags_of(result)[0]) == ("validation", {"ema": "0.2"})
    assert result["groups"][0]["figures"]["test"]["mean"] == 0.5
    assert "on validation data" in result["text"] and not result["warnings"]
    write_run("c", {"ema": 0.3}, test=[0.8])
    result = compare()
    assert (result["split"], flags_of(result)[0]) == ("test", {"ema": "0.1"})
    assert "c has no validation data" in result["text"]
    write_run("d", {"ema": 0.4}, test=None)
    result = compare()
    assert (result["split"], result["metric"]) == ("training", "loss")
    assert "training figures" in result["text"]


def test_the_metric_its_direction_and_the_ranking_can_be_chosen(compare):
    write_run("a", {"ema": 0.1}, [0.9, 0.5], step_ms=1.0)
    write_run("b", {"ema": 0.2}, [0.6, 0.7], step_ms=5.0)
    for argv, winner in (
        ([], "0.2"),
        (["--metric=loss"], "0.2"),
        (["--metric=loss", "--mode=max"], "0.1"),
        (["--rank=best"], "0.1"),
        (["--rank=best", "--metric=loss"], "0.1"),
        (["--rank=step_ms"], "0.1"),
    ):
        assert flags_of(compare(*argv))[0] == {"ema": winner}, argv
    assert "Did you mean accuracy" in compare("--metric=acuracy", code=2)["text"]
    assert "--target_accuracy" in compare("--rank=time_to_target", code=2)["text"]


def test_the_runs_own_best_metric_is_the_default(compare):
    best = {"metric": "loss", "mode": "max"}
    write_run("a", {"best_metric": "loss", "best_mode": "max"}, best=best)
    assert best.items() <= compare().items()


def test_a_target_that_some_seeds_missed_does_not_win(compare):
    for name, times in {"a": (1.0, None), "b": (5.0, 6.0), "c": (None, None)}.items():
        for seed, seconds in enumerate(times):
            write_run(f"{name}{seed}", {"optimizer": name, "seed": seed}, time_to_target=seconds)
    result = compare("--rank=time_to_target")
    assert [(g["flags"]["optimizer"], g["rank"]) for g in result["groups"]] == [
        ("b", 1),
        ("a", 2),
        ("c", None),
    ]
    assert "1.00 (1 of 2)" in result["text"] and "not reached" in result["text"]
    assert result["lead"]["within_noise"] is None


def test_other_data_and_an_edited_model_are_flagged_and_not_pooled(compare):
    write_run("a", {"seed": 0}, data={"train": "t"})
    write_run("b", {"seed": 1}, data={"train": "t", "all_train": "x"})
    assert len(compare()["groups"]) == 1
    write_run("c", {"seed": 2}, data={"train": "t", "all_train": "y"})
    result = compare()
    assert flags_of(result) == [{"data": "#1"}, {"data": "#2"}]
    assert "different data" in result["text"] and "model's file" not in result["text"]
    write_run("c", {"seed": 2, "model": "rbm"}, source="b" * 64)
    assert flags_of(compare()) == [{"model": "mlp"}, {"model": "rbm"}]
    write_run("c", {"seed": 2}, source="b" * 64)
    result = compare()
    assert flags_of(result) == [{"model file": "aaaaaaaa"}, {"model file": "bbbbbbbb"}]
    assert "model's file changed" in result["text"]


def test_unfinished_runs_are_left_out_and_named(compare):
    write_run("a", {"seed": 0}, [0.5], status="stopped_early")
    write_run("b", {"seed": 1}, [0.9], status="interrupted")
    write_run("c", {"seed": 2}, [0.9, 0.9], step=10)  # it was made longer, and is running
    (write_run("d", {"seed": 3}, [0.9]) / "summary.json").unlink()
    result = compare()
    assert result["groups"][0]["figures"]["final"] == {"mean": 0.5, "ci95": None, "n": 1}
    for told in ("1 of 4", "b is interrupted at step 10", "c is unfinished", "d is unfinished"):
        assert told in result["text"]


def test_nothing_finished_or_finite_still_gives_a_table(compare):
    write_run("a", {"ema": 0.1}, status="stopped")
    assert "No run has finished" in compare("--output=a.html,a.md,a.csv")["text"]
    write_run("b", {"ema": 0.2}, [None])
    assert "not finite for 1 seed" in compare("--output=a.html,a.md,a.csv")["text"]


def test_a_repeated_seed_counts_once(compare):
    write_run("a", {}, [0.4])
    write_run("b", {}, [0.6])
    result = compare("./a")
    assert result["groups"][0]["figures"]["final"] == {"mean": 0.5, "ci95": None, "n": 1}
    assert len(result["groups"][0]["runs"]) == 2
    assert "same seed" in result["text"]


def test_users_text_stays_text_in_every_format(compare):
    text = '=1+1,"|*x*[a](b)</script><img src=x>\x1b[2J'
    write_run("a", {"label_column": text, "model_args": "shift=-1"}, [0.9])
    write_run("b", {"label_column": "größe", "model_args": "shift=2"})
    result = compare("--output=out.json,out.csv,out.md,new/out.html")
    assert flags_of(result)[0]["label_column"] == text
    assert "\x1b" not in result["text"]
    with open("out.csv", newline="", encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert (first["label_column"], second["label_column"]) == (f"'{text}", "größe")
    assert (first["model_args.shift"], first["final"], first["final_ci95"]) == ("-1", "0.9", "")
    markdown = Path("out.md").read_text("utf-8")
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()[:4]}) == 1
    assert r"\*x\*\[a\](b)&lt;/script&gt;" in markdown
    page = Path("new/out.html").read_text("utf-8")
    assert "<img src=x>" not in page and "&lt;img src=x&gt;" in page


def test_the_page_overlays_every_run_in_its_groups_colour(compare):
    seeds("a", [0.6, 0.7], ema=0.1)
    seeds("b", [0.8, 0.9], ema=0.2)
    compare("--output=out.html")
    chart = re.search(
        r'type="application/json">(.*?)</script>', Path("out.html").read_text("utf-8")
    )
    lines = json.loads(chart[1])["lines"]
    assert [points[-1] for _, _, points in lines] == [[30, y] for y in (0.8, 0.9, 0.6, 0.7)]
    assert lines[0][1] == lines[1][1] != lines[2][1] == lines[3][1]


@pytest.mark.parametrize(
    ("argv", "told"),
    [
        ([], "Name the folders"),
        (["nowhere"], "does not exist"),
        (["."], "not a run folder"),
        (["a/run.json"], "is a file"),
        (["a", "--output=x.pdf"], ".csv"),
        (["a", "--output=a/summary.json"], "belongs to a run"),
        (["a", "--output=a/run.json/x.csv"], "Cannot make"),
        (["a", "--towers=2"], "would ignore"),
    ],
)
def test_mistakes_are_told(in_tmp, capsys, argv, told):
    write_run("a", {})
    assert main(["compare", *argv]) == 2
    assert told in capsys.readouterr().err
