import json
import shutil

import pytest
import tensorflow as tf

from tests.support import largest_difference, records, saved_weights, toy
from trainer import Config, UsageError, train
from trainer.cli.main import main

FLAGS = toy(
    steps=20,
    towers=2,
    xla="off",
    optimizer="adam",
    learning_rate=0.01,
    lr_schedule="cosine",
    ema=0.9,
    log_every=4,
    eval_every=10,
    checkpoint_every=5,
)
TIMINGS = {"step_ms", "flops_per_second", "examples_per_second", "train_seconds", "peak_memory_mb"}


def results(run_dir):
    return [
        {key: value for key, value in record.items() if key not in TIMINGS}
        for record in records(run_dir)
    ]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(Config(**FLAGS, run_dir=tmp_path_factory.mktemp("unbroken")))["run_dir"]


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory):
    return train(Config(**FLAGS, run_dir=tmp_path_factory.mktemp("stopped"), stop_after=7))[
        "run_dir"
    ]


@pytest.fixture
def stopped(_stopped, tmp_path):
    return shutil.copytree(_stopped, tmp_path / "run")


@pytest.mark.parametrize("flags", [{}, {"input": "stream", "steps_per_loop": 3}, {"input": "feed"}])
def test_a_resumed_run_ends_bit_for_bit(unbroken, stopped, flags):
    assert [record["step"] for record in records(stopped)] == [4, 7]
    train(Config(**FLAGS, **flags, run_dir=stopped))
    assert largest_difference(saved_weights(stopped), saved_weights(unbroken)) == 0
    assert results(stopped) == results(unbroken)
    assert [record["step"] for record in records(stopped)] == [4, 8, 10, 12, 16, 20]


@pytest.mark.slow
def test_a_compiled_loop_with_loss_scaling_resumes_bit_for_bit(tmp_path):
    flags = toy(precision="mixed_float16", loss_scale=2.0**24, steps=30)
    whole = train(Config(**flags, run_dir=tmp_path / "whole"))
    train(Config(**flags, run_dir=tmp_path / "cut", stop_after=3))
    resumed = train(Config(**flags, run_dir=tmp_path / "cut"))
    assert whole["xla"] == "loop" and 3 < whole["skipped_steps"] == resumed["skipped_steps"] < 20
    assert (
        largest_difference(saved_weights(tmp_path / "cut"), saved_weights(tmp_path / "whole")) == 0
    )


@pytest.mark.parametrize(
    "flags", [{"strategy": "mirrored"}, {"strategy": "replicated", "towers": 1}]
)
def test_a_run_resumes_under_another_strategy_or_device_count(unbroken, stopped, flags):
    assert train(Config(**FLAGS | flags, run_dir=stopped))["micro_batches"] == 2
    assert largest_difference(saved_weights(stopped), saved_weights(unbroken)) < 1e-5


def test_other_micro_batches_are_refused_only_where_they_matter(stopped, tmp_path):
    with pytest.raises(UsageError, match="from 2 to 3.*--reshard"):
        train(Config(**FLAGS | {"towers": 3}, run_dir=stopped))
    assert train(Config(**FLAGS | {"towers": 3}, run_dir=stopped, reshard=True))["step"] == 20
    plain = toy("plain", "plain_data", xla="off", run_dir=tmp_path / "plain")
    train(Config(**plain, towers=2, stop_after=3))
    # A constant rate may go on too.
    assert train(Config(**plain | {"steps": 12}, towers=3))["step"] == 12


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (
            {"learning_rate": 0.02, "seed": 1},
            "(?s)--learning_rate: 0.01 there, 0.02 here.*--seed: 0 there, 1 here",
        ),
        ({"steps": 30}, "--steps: 20 there, 30 here"),
        ({"dataset_args": "seed=1"}, "the data: .*other contents"),
        ({"stop_after": 3}, "already at step 7"),
    ],
)
def test_another_experiment_is_refused_and_nothing_changes(stopped, flags, shown):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=shown):
        train(Config(**FLAGS | flags, run_dir=stopped))
    assert before == {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}


def test_one_changed_example_is_noticed_in_resident_data(tmp_path):
    from tests.toys import plain_data

    data = plain_data(rows=5000)
    flags = toy("plain", xla="off", run_dir=tmp_path) | {"dataset": data}
    train(Config(**flags, stop_after=2))
    data[0][0][1, 1] += 1
    with pytest.raises(UsageError, match="other contents"):
        train(Config(**flags))


def test_flags_cfg_repeats_the_run_from_any_folder(unbroken, in_tmp):
    assert main([f"--config={unbroken}/flags.cfg"]) == 0
    (repeated,) = (in_tmp / "runs").iterdir()
    assert largest_difference(saved_weights(repeated), saved_weights(unbroken)) == 0
    assert "run_dir" not in (repeated / "flags.cfg").read_text()


def test_the_folder_has_its_documented_contents(unbroken):
    summary = json.loads(open(f"{unbroken}/summary.json").read())  # noqa: SIM115
    assert (
        summary.items()
        >= {
            "format_version": 2,
            "strategy": "towers",
            "devices": ["CPU:0", "CPU:1"],
            "step": 20,
        }.items()
    )
    assert (
        summary["eval"].keys() == {"examples", "loss", "accuracy"}
        and summary["eval"] == records(unbroken)[-1]["eval"]
    )
    assert summary["examples_per_second"] == pytest.approx(13e3 / summary["step_ms"], rel=1e-3)
    assert {"norm/moving_mean", "table/embeddings"} < saved_weights(unbroken).keys() and len(
        saved_weights(unbroken)
    ) == 8
    latest = tf.train.latest_checkpoint(f"{unbroken}/checkpoints")
    assert (
        tf.train.load_variable(latest, "weights/logits/bias")
        == saved_weights(unbroken)["logits/bias"]
    ).all()


def test_eval_gives_the_summary_s_figures_on_any_devices(unbroken, capsys):
    assert (
        main(["eval", unbroken, "--json", "--towers=3", "--strategy=mirrored", "--batch_size=7"])
        == 0
    )
    averaged = json.loads(capsys.readouterr().out)["eval"]
    assert averaged == pytest.approx(records(unbroken)[-1]["eval"])
    assert main(["eval", f"--run_dir={unbroken}", "--json", "--checkpoint=10"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(
        records(unbroken)[2]["eval"]
    )
    assert main(["eval", unbroken, "--json", "--live_weights"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"]["loss"] != pytest.approx(averaged["loss"])


def test_adapted_statistics_survive_a_resume_and_eval(tmp_path, capsys):
    flags = toy("adapted", "plain_data", xla="off")
    whole = train(Config(**flags, run_dir=tmp_path / "whole"))
    train(Config(**flags, run_dir=tmp_path / "cut", stop_after=3))
    assert train(Config(**flags, run_dir=tmp_path / "cut"))["eval"] == whole["eval"]
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "cut"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == whole["eval"]
