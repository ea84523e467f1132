"""Whole runs in blocks: between workers, resumed under another strategy, and failing."""

import json
from pathlib import Path

import pytest

from tests.support import as_argv, largest_difference, records, saved_weights, start, toy
from trainer import Config, RunError, train
from trainer.cli.main import main
from trainer.run_folder.checkpoints import Checkpoints

pytestmark = pytest.mark.slow
MODELS = Path(__file__).with_name("spread_models.py")
SPREAD = {
    "model": f"{MODELS}:build",
    "dataset": f"{MODELS}:data",
    "batch_size": 13,
    "steps": 9,
    "xla": "off",
    "log_every": 1,
    "ema": 0.5,
}


def in_workers(flags):
    process = start(*as_argv(flags | {"local_workers": 2}))
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize(
    ("common", "spread", "tolerance"),
    [
        ({"optimizer": "lazy_adam", "clip_norm": 0.1}, {"grad_accum": 2}, 1e-4),
        ({"reduce": "ordered"}, {"pipeline": 2, "grad_accum": 2, "remat": "hidden,norm"}, 0),
    ],
    ids=str,
)
def test_a_run_passes_from_towers_to_sharded_workers_and_back(tmp_path, common, spread, tolerance):
    flags, plain, moved = SPREAD | common, tmp_path / "plain", tmp_path / "moved"
    train(Config(**flags, towers=4, run_dir=plain))
    train(Config(**flags, towers=4, run_dir=moved, stop_after=2))
    output = in_workers(flags | spread | {"strategy": "sharded", "run_dir": moved, "stop_after": 6})
    assert "split by rows: spread/table/embeddings" in output
    train(Config(**flags, towers=4, strategy="sharded", run_dir=moved))
    assert largest_difference(saved_weights(moved), saved_weights(plain)) <= tolerance
    left, right = (Checkpoints(run).newest() for run in (moved, plain))
    assert left.values.keys() == right.values.keys()
    assert largest_difference(left.average, right.average) <= tolerance
    for left, right in zip(records(moved), records(plain), strict=True):
        assert left["gradient_norm"] == pytest.approx(right["gradient_norm"], rel=1e-3)
        assert left.get("eval", {}) == pytest.approx(right.get("eval", {}), rel=1e-3)


def test_workers_with_pipelines_of_their_own_have_the_bits_of_towers(tmp_path):
    flags = toy(steps=4, reduce="ordered", xla="off")
    in_workers(
        flags
        | {"strategy": "multi_worker", "pipeline": 2, "grad_accum": 2, "run_dir": tmp_path / "a"}
    )
    train(Config(**flags, towers=4, run_dir=tmp_path / "b"))
    assert largest_difference(saved_weights(tmp_path / "a"), saved_weights(tmp_path / "b")) == 0


def test_sharded_workers_save_together_when_the_data_fails(tmp_path):
    flags = toy("two_classes", "counted_batches", dataset_args="fail_at=7", steps=20, xla="off")
    process = start(
        *as_argv(flags | {"strategy": "sharded", "local_workers": 2, "run_dir": tmp_path})
    )
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 1 and "the simulator broke" in output, output
    assert set(Checkpoints(tmp_path).newest().weights) == {"two/logits/kernel", "two/logits/bias"}


@pytest.mark.parametrize("xla", ["off", "on"])
def test_a_timeline_has_each_micro_batch_on_each_stage(tmp_path, capsys, xla):
    train(
        Config(**toy(steps=3, xla=xla), pipeline=2, grad_accum=3, trace_steps=3, run_dir=tmp_path)
    )
    trace = json.loads((tmp_path / "timeline" / "step_000003.json").read_text())
    passes = [e for e in trace["traceEvents"] if e["args"].keys() == {"device", "micro_batch"}]
    first = [e["name"] for e in passes if e["args"]["device"] == "CPU:0"]
    assert first == [
        "0 forward",
        "1 forward",
        "0 backward",
        "2 forward",
        "1 backward",
        "2 backward",
    ]
    assert {e["args"]["micro_batch"] for e in passes if e["args"]["device"] == "CPU:1"} == {
        0,
        1,
        2,
    }
    assert 0 < trace["summary"]["pipeline"]["idle"] < 1
    output = capsys.readouterr().out
    assert "stage 1  CPU:1: " in output and "The slowest is stage" in output


def test_a_step_that_is_not_finite_is_replayed_on_the_host(tmp_path):
    flags = toy("plain", "plain_data", optimizer="sgd", learning_rate=3e38, xla="off")
    with pytest.raises(RunError) as caught:
        train(Config(**flags, strategy="sharded", pipeline=2, grad_accum=2, run_dir=tmp_path))
    assert "replay" not in str(caught.value) and "logits" in str(caught.value)


def test_a_saved_run_is_evaluated_block_by_block(tmp_path, capsys):
    summary = train(Config(**toy(xla="off"), pipeline=2, grad_accum=2, run_dir=tmp_path))
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--strategy=sharded", "--towers=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(summary["eval"], abs=1e-6)
