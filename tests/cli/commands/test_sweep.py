import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, as_argv, largest_difference, saved_weights, toy, trained_weights
from tests.sweeps import fake_run
from trainer.cli.main import main
from trainer.sweeps import runner, slots

FAKE = (sys.executable, "-I", "-S", fake_run.__file__)
RATES = "--vary=learning_rate=0.2|0.7"


@pytest.fixture
def sweep(in_tmp, monkeypatch, capsys):
    monkeypatch.setattr(runner, "TRAIN", FAKE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*argv, code=0):
        assert main(["sweep", *argv]) == code
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def held_sweep(sweep):
    """Starts a sweep in a process of its own, and waits until its first run is under way."""
    started = []

    def start(hold="", grace=60):
        Path("hold").write_text(hold)
        code = (
            "from trainer.cli import main; from trainer.sweeps import runner; "
            f"runner.TRAIN, runner.GRACE_SECONDS = {FAKE!r}, {grace}; main.run()"
        )
        process = subprocess.Popen(
            [sys.executable, "-c", code, "sweep", RATES, "--run_dir=s"],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        until(starts)
        return process, psutil.Process(process.pid).children(recursive=True)

    yield start
    for process in started:
        process.kill()
        process.communicate()


def starts():
    path = Path("starts.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def statuses():
    return [run["status"] for run in json.loads(Path("s/sweep.json").read_text())["runs"].values()]


def until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_each_point_runs_for_each_seed_and_the_table_follows(sweep):
    output = sweep(RATES, "--seeds=2", "--seed=5", "--steps=7", "--run_dir=s")
    ran = [tuple(s["flags"][key] for key in ("learning_rate", "seed", "steps")) for s in starts()]
    assert ran == [(rate, seed, "7") for seed in "56" for rate in ("0.2", "0.7")]
    assert len({start["flags"]["run_dir"] for start in starts()}) == 4
    assert "learning_rate=0.7 leads learning_rate=0.2 by 0.50" in output
    best = json.loads(Path("s/comparison.json").read_text())["groups"][0]
    assert best["figures"]["final"]["mean"] == pytest.approx(0.755)


def test_the_same_command_finds_its_folder_and_more_seeds_extend_it(sweep):
    sweep(RATES)
    assert "2 of 2 finished already" in sweep("--vary=learning_rate=0.20|7e-1")
    sweep(RATES, "--seeds=0,9")
    assert [start["flags"]["seed"] for start in starts()] == ["0", "0", "9", "9"]
    assert len(list(Path("runs").iterdir())) == 1


def test_finished_runs_of_an_edited_model_are_not_joined_by_new_ones(sweep):
    Path("edited").touch()
    sweep("--seeds=1")
    assert "model's file has changed" in sweep("--seeds=2", code=2)
    assert len(starts()) == 1


def test_another_sweep_or_a_strangers_folder_is_refused_and_left_alone(sweep):
    sweep(RATES, "--seeds=2", "--run_dir=s")
    before = Path("s/sweep.json").read_text()
    for argv, told in (
        (["--vary=learning_rate=0.2|0.6", "--seeds=2"], "0.7 there and 0.6 here"),
        ([RATES, "--seeds=2", "--steps=3"], "--steps is not given there and 3 here"),
        (["--vary=learning_rate=0.2|0.7|0.8", "--seeds=2"], "it has 2 points"),
        ([RATES], "it has seed 1"),
    ):
        assert told in sweep(*argv, "--run_dir=s", code=2)
    assert Path("s/sweep.json").read_text() == before
    assert "not a sweep's" in sweep(RATES, "--run_dir=.", code=2)
    assert sorted(os.listdir()) == ["s", "starts.jsonl"]


def test_a_failed_run_is_recorded_the_rest_go_on_and_it_is_tried_again(sweep):
    argv = ("--vary=learning_rate=0.13|0.14|0.5", "--run_dir=s")
    output = sweep(*argv, code=1)
    assert statuses() == ["failed", "failed", "finished"]
    assert "1-0.13-seed0 failed: Step 3: the loss is not finite." in output
    assert "2-0.14-seed0 failed: Ended by signal 9" in output
    assert "some output" in Path("s/logs/1-0.13-seed0.log").read_text()
    Path("mended").touch()
    assert "not finite" not in sweep(*argv, code=1)
    assert statuses() == ["finished", "failed", "finished"]
    assert len(starts()) == 5


@pytest.mark.parametrize(
    ("argv", "told"),
    [
        ([], "nothing to sweep"),
        (["--vary=learning_rte=1|2"], "Did you mean learning_rate"),
        (["--vary=towers=1|0"], "at least 1"),
        (["--vary=seed=1|2"], "--seeds=3"),
        (["--vary=stop_after=1|2"], "one start"),
        (["--vary=towers.x=1|2"], "has no keys"),
        (["--vary=learning_rate=0.1|1e-1"], "the same run"),
        (["--vary=towers=1|8", "--batch_size=4"], "towers=8: --batch_size=4"),
        (["--vary=strategy=towers|replicated", "--reduce=ring"], "--skip_invalid"),
        (["--vary=strategy=towers|replicated", "--reduce=ring"], "Or tie a flag"),
        (["--vary=optimizer=adam|momentum", "--momentum=0.5"], "optimizer=adam: --momentum"),
        (["--vary=devices=GPU:0|GPU:1", "--skip_invalid"], "needs a GPU"),
        ([RATES, "--learning_rate=1"], "both given"),
        (["--vary=model_args.k=1|2", "--model_args=k=3"], "both given"),
        ([RATES, "--seeds=0"], "at least 1"),
        ([RATES, "--seeds=1,1"], "twice"),
        ([RATES, "--seeds=1,2", "--seed=1"], "no effect"),
        ([RATES, "--search_seed=1"], "--trials"),
        ([RATES, "--stop_after=3"], "would ignore"),
        ([RATES, "--rank=time_to_target"], "--target_accuracy"),
    ],
)
def test_a_mistake_is_told_before_anything_starts(sweep, argv, told):
    assert told in sweep(*argv, code=2)
    assert not os.listdir()


def test_a_flag_that_suits_some_points_is_tied_or_those_points_are_listed(sweep):
    sweep("--vary=strategy=towers|replicated&reduce=ring")
    assert [start["flags"].get("reduce") for start in starts()] == [None, "ring"]
    output = sweep("--vary=strategy=towers|replicated", "--reduce=ring", "--skip_invalid")
    assert "Left out strategy=towers" in output
    assert [start["flags"]["strategy"] for start in starts()[2:]] == ["replicated"]


def test_a_key_of_model_args_joins_the_fixed_ones(sweep):
    sweep("--model=mlp", "--model_args=dropout=0.1", "--vary=model_args.hidden=default|(8,4)")
    assert [start["flags"]["model_args"] for start in starts()] == [
        "dropout=0.1",
        "dropout=0.1,hidden=(8, 4)",
    ]


def test_a_random_search_resumes_with_the_same_draws(sweep):
    argv = ("--vary=learning_rate=loguniform(0.2,0.9)", "--trials=3")
    sweep(*argv)
    sweep(*argv)
    assert len(starts()) == 3
    sweep(*argv, "--search_seed=1")
    assert len({start["flags"]["learning_rate"] for start in starts()}) == 6


def test_the_command_line_wins_over_a_preset(sweep):
    Path("mine.cfg").write_text(
        "--vary=optimizer=adam|momentum; towers=1|2\n--seeds=3\n--momentum=0.5\n--steps=4\n"
    )
    output = sweep("--config=mine.cfg", "--seeds=1", "--towers=3", "--run_dir=s")
    assert "varies towers, and the command line fixes it" in output
    assert "--momentum needs --optimizer=momentum, so it has no effect at 1 of 2" in output
    assert [(s["flags"]["towers"], s["flags"]["config"]) for s in starts()] == [
        ("3", "s/base.cfg")
    ] * 2
    assert Path("s/base.cfg").read_text() == "--momentum=0.5\n--steps=4\n"


@pytest.mark.skipif(len(slots.usable_cores()) < 2, reason="needs two cores that can be assigned")
def test_parallel_runs_have_cards_and_cores_of_their_own(sweep, monkeypatch):
    monkeypatch.setattr(slots, "count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert "2 runs ran side by side" in sweep(RATES, "--parallel=2")
    first, second = starts()
    assert {first["cards"], second["cards"]} == {"4", "6"}
    assert not set(first["cores"]) & set(second["cores"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_lets_its_run_save_leaves_nothing_and_resumes(sweep, held_sweep, number):
    process, family = held_sweep()
    assert set(starts()[0]["pids"]) < {member.pid for member in family}
    assert "Another sweep is using" in sweep(RATES, "--run_dir=s", code=2)
    process.send_signal(number)
    output, _ = process.communicate(timeout=40)
    until(lambda: all(map(is_gone, family)))
    assert json.loads(Path("s/1-0.2-seed0/summary.json").read_text())["status"] == "interrupted"
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "To resume: python -m trainer sweep" in output
        assert statuses() == ["interrupted", "waiting"]
    Path("hold").unlink()
    assert "seed=0: resuming" in sweep(RATES, "--run_dir=s")
    assert statuses() == ["finished", "finished"]


def test_a_run_that_will_not_stop_is_killed_after_its_sweep(held_sweep):
    process, family = held_sweep("deaf", grace=0.2)
    process.kill()
    until(lambda: all(map(is_gone, family)))
    assert not Path("s/1-0.2-seed0").exists()


def test_a_second_ctrl_c_kills_at_once(held_sweep):
    process, family = held_sweep("deaf")
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stdout)
    time.sleep(1.1)  # a signal sooner than this counts as the same press
    process.send_signal(signal.SIGINT)
    until(lambda: all(map(is_gone, family)))
    assert not Path("s/1-0.2-seed0").exists()


def test_neither_command_loads_tensorflow(sweep):
    code = (
        "import sys; from trainer.cli.main import main; from trainer.sweeps import runner; "
        f"runner.TRAIN = {FAKE!r}; "
        "print(main(['sweep', '--seeds=1', '--run_dir=s']), main(['compare', 's']), "
        "{'tensorflow', 'keras'} & set(sys.modules))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.splitlines()[-1] == "0 0 set()"


@pytest.mark.slow
def test_real_runs_train_as_train_does(in_tmp, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = toy("plain", "plain_data", xla="off", validation_split=0.2)
    Path("base.cfg").write_text("\n".join(as_argv(flags)))
    vary = "--vary=model_args.width=3|default&model_args.depth=2"
    assert main(["sweep", "--config=base.cfg", vary, "--seed=4", "--run_dir=s"]) == 1
    output = capsys.readouterr().out
    assert "Ranked by final accuracy on validation data" in output
    assert "failed: --model_args: plain has no argument 'depth'" in output
    alone = trained_weights(**flags, model_args="width=3", seed=4)
    assert largest_difference(saved_weights("s/1-3-seed4"), alone) < 1e-6
