"""Real runs with --trace_steps."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest
import tensorflow as tf

import trainer
from tests.support import as_argv, largest_difference, saved_weights, start, toy, trained_weights
from trainer.base import internals
from trainer.cli.main import main
from trainer.timeline import placed, profile, trace_files

PLANTED = Path(__file__).with_name("planted.py")
GENERATED = "tests.timeline.slow_data:generated"


def plain(**flags):
    return toy("plain", "plain_data", batch_size=16) | flags


def train(run, flags):
    trainer.train(trainer.Config(**flags, run_dir=str(run)))
    return {step: read(run, step) for step in trace_files.traced_steps(run)[0]}


def read(run, step, worker=0):
    """The summary, and the slices by lane. Checks what holds for every trace."""
    trace = json.loads(trace_files.path_of(run, worker, step).read_text())
    events, summary = trace["traceEvents"], trace["summary"]
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    for before, after in itertools.pairwise(slices):
        assert before["tid"] != after["tid"] or before["ts"] + before["dur"] <= after["ts"]
    end_ms = max(e["ts"] + e["dur"] for e in slices) / 1e3
    assert sum(summary["parts_ms"].values()) == pytest.approx(summary["step_ms"], abs=1e-5)
    assert summary["step_ms"] == pytest.approx(end_ms, abs=1e-4)
    assert summary["step"] == step and all(0 <= share <= 1 for share in summary["busy"].values())
    return summary, {name: [e for e in slices if e["pid"] == pid] for pid, name in titles.items()}


@pytest.mark.parametrize(
    ("strategy", "xla"),
    [("towers", "off"), ("towers", "on"), ("replicated", "off"), ("mirrored", "off")],
)
def test_each_tower_has_its_lane_and_transfers_are_shown(tmp_path, strategy, xla):
    flags = plain(strategy=strategy, xla=xla, towers=2, steps=4, trace_steps="3")
    summary, lanes = train(tmp_path, flags)[3]
    for tower in (0, 1):
        passes = [e for e in lanes[f"CPU:{tower}"] if e["cat"] in ("forward", "backward")]
        named = {e["name"].rpartition("/")[0] for e in passes}
        for phase, layer in itertools.product(("forward", "backward"), ("hidden", "logits")):
            assert f"tower_{tower}/{phase}/{layer}" in named
        assert {e["args"]["tower"] for e in passes if "variable" not in e["args"]} == {tower}
    sent = {(e["args"]["source"], e["args"]["device"]) for e in lanes["Transfers"]}
    assert sent == {("CPU:0", "CPU:1"), ("CPU:1", "CPU:0")}
    assert all(summary["parts_ms"][part] > 0 for part in ("input", "aggregate", "update"))


def test_compiled_ops_keep_their_tower_when_the_event_of_their_call_is_lost(tmp_path, monkeypatch):
    def losing(space):
        found = whole(space)
        kept = [op for op in found.ops if "tower_1" not in op.name or op.type not in placed.CALLS]
        return dataclasses.replace(found, ops=kept)

    whole = profile.read
    monkeypatch.setattr(profile, "read", losing)
    _, lanes = train(tmp_path, plain(xla="on", towers=2, steps=4, trace_steps="3"))[3]
    for tower in (0, 1):
        assert f"tower_{tower}/forward/hidden/MatMul" in [e["name"] for e in lanes[f"CPU:{tower}"]]


def test_a_compiled_filter_gradient_has_its_layer(tmp_path):
    flags = toy(data="image_data", xla="on", steps=3, trace_steps="3")
    _, lanes = train(tmp_path, flags | {"model": f"{PLANTED}:convolving"})[3]
    named = [e["name"] for e in lanes["CPU:0"]]
    assert "tower_0/forward/conv/Conv2D" in named and "backward/conv/convolution" in named


def test_single_steps_are_cut_from_a_long_loop_and_the_weights_stay(tmp_path, capsys):
    flags = toy(xla="off", steps=12, steps_per_loop=100, log_every=100)
    traces = train(tmp_path, flags | {"trace_steps": "1,5-6,6,12"})
    assert list(traces) == [1, 5, 6, 12]
    for step, (summary, lanes) in traces.items():
        assert [
            e["args"]["op"].endswith("logits./MatMul_grad/MatMul_1") for e in lanes["CPU:0"]
        ].count(True) == 1
        assert summary["first"] == (step == 1)
        (raw,) = (tmp_path / f"timeline/xprof/plugins/profile/step_{step:06d}").iterdir()
        assert "/host:CPU" in [p.name for p in internals.parse_profile(raw.read_bytes()).planes]
    assert capsys.readouterr().out.count("The bottleneck is") == 4
    assert not list(tmp_path.rglob("*.partial"))
    assert largest_difference(saved_weights(tmp_path), trained_weights(**flags)) == 0


@pytest.mark.parametrize(
    ("kind", "xla", "steps"), [("churn", "off", "all"), ("churn", "on", "all"), ("nap", "off", "3")]
)
def test_a_slow_layer_is_named(tmp_path, kind, xla, steps):
    flags = plain(model=f"{PLANTED}:slow_layer", model_args={"kind": kind}, xla=xla, steps=6)
    flags |= {"dataset": GENERATED, "trace_steps": steps}
    summary = trace_files.typical([summary for summary, _ in train(tmp_path, flags).values()])
    assert summary["bottleneck"]["layer"] == summary["slowest_ops"][0]["layer"] == "culprit"
    assert "layer culprit" in summary["bottleneck"]["sentence"]
    assert ("Python callback" in summary["bottleneck"]["sentence"]) == (kind == "nap")


@pytest.mark.parametrize(
    "flags",
    [
        {"trace_steps": "10", "xla": "on", "steps_per_loop": 100},  # all ten batches come at once
        {"trace_steps": "10", "xla": "off"},
        {"trace_steps": "all", "xla": "off"},
        {"trace_steps": "all", "xla": "off", "feed_workers": 2},
    ],
)
@pytest.mark.slow
def test_a_slow_generator_is_named(tmp_path, flags):
    flags = plain(dataset=GENERATED, dataset_args={"seconds": 0.05}, **flags)
    summary = trace_files.typical([summary for summary, _ in train(tmp_path, flags).values()])
    assert summary["bottleneck"]["kind"] == "input"
    assert "waits" in summary["bottleneck"]["sentence"]
    assert summary["step_ms"] >= 50 / flags.get("feed_workers", 1)  # a sleep is never short


def test_a_step_beyond_the_schedule_is_refused(tmp_path, capsys):
    assert main(as_argv(plain(xla="off", trace_steps="9-11", run_dir=tmp_path))) == 2
    assert "names step 11, and the run ends at step 10" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_traces_and_tells_of_those_it_missed(tmp_path, capsys):
    train(tmp_path, plain(xla="off", trace_steps="2", stop_after=4))
    assert list(train(tmp_path, plain(xla="off", trace_steps="2-3,7"))) == [2, 7]
    assert "too late to trace 1 of these" in capsys.readouterr().err


def test_a_profiler_that_is_already_running_is_left_running(tmp_path, capsys):
    tf.profiler.experimental.start(str(tmp_path / "theirs"))
    try:
        assert main(as_argv(plain(xla="off", trace_steps="1", run_dir=tmp_path / "run"))) == 1
    finally:
        tf.profiler.experimental.stop(save=False)
    assert "already running" in capsys.readouterr().err


@pytest.mark.slow
def test_every_worker_writes_its_own_and_the_report_shows_all(tmp_path):
    flags = plain(strategy="multi_worker", local_workers=2, xla="off", steps=4, trace_steps="3")
    flags["worker_timeout"] = 60
    process = start(*as_argv(flags | {"run_dir": tmp_path / "run"}))
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    page = (tmp_path / "run/report.html").read_text()
    for worker in (0, 1):
        summary, lanes = read(tmp_path / "run", 3, worker)
        assert {e["args"].get("tower") for e in lanes["CPU:0"]} - {None} == {worker}
        waits = [e for e in lanes["CPU:0"] if e["args"]["type"].startswith("Collective")]
        assert {e["cat"] for e in waits} == {"aggregate"} and summary["worker"] == worker
        assert f"worker {worker}, step 3" in page
