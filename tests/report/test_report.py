import io
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import trainer
from tests import toys
from tests.report.made import write_run, write_trace
from tests.support import ROOT, toy
from trainer.base.errors import RunError
from trainer.cli.main import main
from trainer.report import curves, figures, metrics, page, steps
from trainer.timeline import trace_files


def rebuilt(run):
    assert main(["report", str(run)]) == 0
    return (run / "report.html").read_text("utf-8")


def train(run, draw, **flags):
    class Drawing(trainer.Task):
        def figures(self):
            return draw(self.model)

    flags = toy("plain", "plain_data", xla="off", run_dir=str(run), **flags)
    return trainer.train(
        trainer.Config(**flags | {"model": lambda spec: Drawing(toys.plain(spec))})
    )


def test_a_run_writes_the_page_and_report_rebuilds_it_without_tensorflow(tmp_path, capsys):
    seen = []

    def draw(model):
        seen.append(model.get_layer("hidden").kernel.numpy())
        return {"Grey": np.array([[0, 0.5, 1]]), "Loud": np.full((2, 2), 7.0), "Flat": np.zeros(3)}

    summary = train(tmp_path, draw, ema=0.9, trace_steps="4")
    with np.load(tmp_path / "weights.npz") as live:
        assert not np.allclose(seen[0], live["hidden/kernel"])  # it saw the moving average
    (figure,) = figures.load(tmp_path)
    assert np.asarray(Image.open(io.BytesIO(figure.png))).tolist() == [[0, 128, 255]]
    warnings = capsys.readouterr().err
    assert "'Loud' is left out" in warnings and "'Flat' is left out" in warnings
    assert "cannot be shown" not in warnings

    written = (tmp_path / "report.html").read_text("utf-8")
    assert f"<b>{summary['eval']['accuracy']:.4g}</b>" in written
    assert all(words in written for words in ("Grey", "The bottleneck is", "--ema=0.9"))
    (tmp_path / "report.html").unlink()
    script = (
        "import sys; from trainer.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, "report", f"--run_dir={tmp_path}"], cwd=ROOT, check=True
    )
    assert (tmp_path / "report.html").read_text("utf-8") == written


def test_faults_in_the_figures_and_the_page_do_not_lose_the_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(page, "write", lambda run: [][0])
    assert train(tmp_path, lambda model: 1 / 0)["status"] == "finished"
    warnings = capsys.readouterr().err
    assert "ZeroDivisionError" in warnings and "report.html was not written" in warnings


def test_a_failed_run_has_its_curves(tmp_path):
    with pytest.raises(RunError):
        train(tmp_path, dict, learning_rate=1e9, weight_decay=1, log_every=1)
    written = (tmp_path / "report.html").read_text("utf-8")
    assert "unfinished" in written and 'class="line"' in written


def test_a_run_that_is_still_going(tmp_path):
    write_run(tmp_path)
    assert "unfinished" not in rebuilt(tmp_path)
    with (tmp_path / "metrics.jsonl").open(
        "a"
    ) as file:  # it was resumed, and the last line is torn
        file.write('{"step": 12, "loss": 0.1}\n{"step": 1')
    resumed = rebuilt(tmp_path)
    assert (
        "unfinished" in resumed and "test accuracy, step 10" in resumed and "<b>12</b>" in resumed
    )
    (tmp_path / "summary.json").unlink()
    assert rebuilt(tmp_path) == resumed
    for name in ("metrics.jsonl", "audit.json"):
        (tmp_path / name).unlink()
    assert "no record yet" in rebuilt(tmp_path)


@pytest.mark.parametrize("content", ["", "[]", '{"transfers": [1], "summary": 3}'])
@pytest.mark.parametrize(
    "name", ["audit.json", "timeline/step_000003.json", "figures/figure_001.png"]
)
def test_a_damaged_file_costs_only_its_part(tmp_path, capsys, name, content):
    (write_run(tmp_path) / name).write_text(content)
    assert 'class="line"' in rebuilt(tmp_path)
    assert name.partition("/")[0] in capsys.readouterr().err


def test_what_is_no_run_is_refused(tmp_path, capsys):
    assert main(["report"]) == main(["report", str(tmp_path)]) == 2
    assert "not a run folder" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_page_stays_small_however_much_was_traced_and_recorded(tmp_path, monkeypatch):
    write_run(tmp_path)
    for step in range(1, 200):
        write_trace(tmp_path, step, ops=3000 if step == 199 else 2)
    lines = (json.dumps({"step": n, "loss": math.sin(n)}) + "\n" for n in range(20_000))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    opened, read = set(), trace_files.read
    monkeypatch.setattr(trace_files, "read", lambda path: opened.add(path) or read(path))
    monkeypatch.setattr(steps, "_MOST_SLICES", 600)
    text = rebuilt(tmp_path)
    assert len(text) < 90_000 and len(opened) == 40
    assert "40 of 199 traced steps" in text and "The 2,900 shortest ops" in text


def test_each_metric_has_a_line_for_each_split():
    records = [
        {"step": 1, "loss": 3, "step_ms": 2, "note": "text", "gpu_utilization": {"GPU:1": 15}},
        {"step": 2, "loss": None, "eval": {"examples": 5, "loss": 4}, "validation": {"f1": 0.5}},
    ]
    assert {
        c.title: [(s.label, [*s.xs], [*s.ys]) for s in c.series] for c in metrics.charts(records)
    } == {
        "loss": [("train", [1], [3]), ("test", [2], [4])],
        "f1": [("validation", [2], [0.5])],
        "Step time, ms": [("train", [1], [2])],
        "GPU utilisation, %": [("GPU:1", [1], [15])],
    }


@pytest.mark.parametrize("seed", range(10))
def test_thinning_keeps_the_ends_and_the_extremes_and_the_axis_holds_all(seed):
    random = np.random.default_rng(seed)
    ys = random.standard_cauchy(random.integers(1, 5000)) * 10.0 ** random.integers(-30, 30)
    points = list(enumerate(ys))
    kept = curves.thinned(points, 100)
    assert len(kept) <= 100 and kept == sorted(kept)
    assert {points[i] for i in (0, -1, ys.argmin(), ys.argmax())} <= set(kept)
    axis = curves.Axis.over(ys, margin=0.06)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 6
    assert all(0 <= axis.percent(value) <= 100 for value in [*axis.ticks, ys.min(), ys.max()])
