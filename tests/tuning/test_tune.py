"""The command, and the real steps behind its search. No test depends on what is faster."""

import contextlib
import dataclasses
from pathlib import Path

import pytest

from tests.support import as_argv, largest_difference, toy, trained_weights
from trainer import Config, UsageError
from trainer.cli.main import main
from trainer.config import values
from trainer.tuning import output, steps
from trainer.tuning.processes import Processes
from trainer.tuning.search import Failed, Result, Trial
from trainer.tuning.space import Setting

PLAIN = toy("plain", "plain_data", towers=2, xla="off")


def as_text(flags):
    return {name: values.spell(value) for name, value in flags.items()}


def test_it_overwrites_only_a_file_of_its_own_that_it_does_not_read(in_tmp, capsys):
    config = Config(model="mlp")
    setting = Setting.of(config)
    output.write(Path("tuned.cfg"), config, Result(setting, [Trial(setting, 1)], 0.1, "Kept."))
    assert output.checked_path(".", config) == Path("tuned.cfg")
    Path("outer.cfg").write_text("--flagfile=tuned.cfg\n")
    Path("link.cfg").symlink_to("tuned.cfg")
    Path("data.csv").write_text("a,b\n")
    before = {path: path.read_bytes() for path in in_tmp.iterdir()}
    for flags, words in {
        "--config=tuned.cfg": "read as part of --config",
        "--config=outer.cfg": "read as part of --config",
        "--config=link.cfg": "read as part of --config",
        "--dataset=data.csv --output=data.csv": "did not write it",
        "--output=data.csv/tuned.cfg": "not a folder that can be written",
        "--strategy=multi_worker": "this machine alone",
        "--run_dir=run": "would ignore --run_dir",
        "--only=thread": "Did you mean threads",
    }.items():
        assert main(["tune", *flags.split()]) == 2
        assert words in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in in_tmp.iterdir()}


def test_a_step_that_the_audit_says_will_not_fit_is_never_run(in_tmp, monkeypatch):
    monkeypatch.setattr(steps.choice, "free_bytes", lambda place, limit: 100)
    monkeypatch.setattr(steps.Experiment, "advance", lambda *arguments: pytest.fail("it ran"))
    setting = Setting.of(Config(**PLAIN, input="feed", strategy="replicated"))
    built = steps.Steps(as_text(PLAIN | {"input": "feed"}), setting, str(in_tmp))
    words = "would not fit: the audit expects .* of 100 B on the host"
    with contextlib.closing(built), pytest.raises(UsageError, match=words):
        built.step_seconds(setting, 0.01)


def test_the_check_passes_rounding_and_finds_a_small_fault(in_tmp):
    setting = dataclasses.replace(Setting.of(Config(**PLAIN)), towers=1, grad_accum=2)
    built = steps.Steps(as_text(PLAIN), setting, str(in_tmp))
    reference = built.weights(None)
    assert built.compare(setting, None, reference) == ("", "", False)
    path = next(iter(reference[-1]))
    reference[-1][path] = reference[-1][path] + 1e-4
    assert built.compare(setting, None, reference) == ("", path, True)


@pytest.mark.slow
def test_processes_outlast_a_hang_and_a_crash_and_find_other_weights(in_tmp):
    flags = PLAIN | {"model": f"{Path(__file__).with_name('faulty.py')}:by_threads"}
    flags["dataset"] = flags["model"].replace("by_threads", "pipeline")
    with contextlib.closing(Processes(as_text(flags | {"input": "resident"}), 0.01)) as timer:
        later = timer.now() + 600
        assert timer.open(later).facts.is_pipeline

        def but(**changes):
            return dataclasses.replace(timer.original, **changes)

        with pytest.raises(Failed, match="given up"):
            timer.step_seconds(but(intra_op_threads=97), timer.now() + 3)
        with pytest.raises(Failed, match="died with exit code 7"):
            timer.step_seconds(but(inter_op_threads=1), later)
        with pytest.raises(Failed, match="--remat"):
            timer.step_seconds(but(remat=("absent",)), later)
        assert timer.step_seconds(but(towers=1, grad_accum=2), later) > 0
        assert "logits" in timer.difference(but(intra_op_threads=97, inter_op_threads=1), later)
        assert not timer.difference(but(strategy="replicated", reduce="ring"), later)


@pytest.mark.slow
def test_the_flagfile_trains_the_same_weights_from_any_folder(in_tmp, monkeypatch, capsys):
    argv = ["tune", *as_argv(PLAIN), "--only=towers,xla", "--output=new/fast.cfg", "--budget=200"]
    assert main(argv) == 0
    assert "(as given)" in capsys.readouterr().out
    monkeypatch.chdir("new")
    assert largest_difference(trained_weights(config="fast.cfg"), trained_weights(**PLAIN)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (toy("unseeded", "plain_data"), 2, "could not check its choice"),
        (toy(dataset="absent.csv"), 2, "absent.csv"),
        (toy("plain", "plain_data", model_args="width=None"), 1, "Traceback"),
    ],
)
def test_a_run_that_fails_as_given_is_told_as_train_tells_it(in_tmp, capsys, flags, code, words):
    assert main(["tune", *as_argv(flags | {"xla": "off"})]) == code
    assert words in capsys.readouterr().err
    assert not Path("tuned.cfg").exists()
