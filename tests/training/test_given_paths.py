"""Paths with wildcards in their names, stale weights, and outputs that are also inputs."""

import copy
import functools
import json
import operator
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from trainer.input.loading import open_data

from tests.support import ROOT, as_argv, largest_difference, saved_weights, toy
from trainer import Config, UsageError, load, train
from trainer.assembly import warm_start
from trainer.base import wildcards
from trainer.cli.main import main
from trainer.run_folder import folder, outputs
from trainer.run_folder.checkpoints import Checkpoints

FLAGS = toy("plain", xla="off", steps=4, test_split=0.2, checkpoint_every=2)
TABLE = "a,b,label\n" + "".join(f"{n / 7},{n % 5 / 3},{'xy'[n % 2]}\n" for n in range(40))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("given") / "work[1]"
    root.mkdir()
    (root / "t.csv").write_text(TABLE)
    train(Config(**FLAGS | {"dataset": root / "t.csv"}, run_dir=root / "run"))
    return root


@pytest.fixture
def run(trained, in_tmp):
    return shutil.copytree(trained / "run", in_tmp / "run")


@pytest.mark.parametrize("name", ["hidden[64]", "a*", "b?", "c\\d", "[!x]", "e[", "f]"])
def test_checkpoints_open_under_any_name(run, name):
    weights = saved_weights(run)
    found = Checkpoints(run.rename(name)).newest()
    assert found.step == 4 and largest_difference(found.weights, weights) == 0


def test_a_pattern_is_one_only_below_the_folders_that_exist(in_tmp, monkeypatch):
    for name in ("set[1]", "set1"):
        Path(name).mkdir()
        Path(name, f"part_of_{name[3]}.csv").write_text(TABLE)
    assert wildcards.matching(Path("set[1]/*.csv")) == [Path("set[1]/part_of_[.csv")]
    assert wildcards.matching(in_tmp / "set[12]/*.csv") == [in_tmp / "set1/part_of_1.csv"]
    for flags in (
        {"dataset": in_tmp / "set[1]/*_[[].csv"},
        {"dataset": "*.csv", "data_dir": "set[1]"},
    ):
        assert open_data(Config(model="mlp", **flags))[1].examples == 40


@pytest.mark.slow
def test_every_command_works_in_a_folder_with_wildcards(in_tmp, monkeypatch, capsys):
    Path("work[1]*").mkdir()
    monkeypatch.chdir("work[1]*")
    monkeypatch.setenv("TRAINER_CACHE", str(Path("cache[2]").absolute()))
    Path("t.csv").write_text(TABLE)
    argv = as_argv(FLAGS | {"dataset": "*.csv", "run_dir": "runs/hidden[64]", "trace_steps": 2})
    for command in (
        [*argv, "--tensorboard", "--stop_after=2"],
        [*argv, "--tensorboard"],
        ["eval", "runs/hidden[64]"],
        ["predict", "runs/hidden[64]", "--dataset=t.csv", "--output=p[1].jsonl"],
        ["export", "runs/hidden[64]", "--output=served[1]"],
        ["export", "runs/hidden[64]", "--output=m[1].keras"],
        ["report", "runs/hidden[64]"],
    ):
        assert main(command) == 0, capsys.readouterr().err
    assert "damaged" not in capsys.readouterr().err
    assert len(list(Path("runs/hidden[64]/tensorboard").iterdir())) == 1
    assert Path("runs/hidden[64]/timeline/step_000002.json").exists()
    served = tf.saved_model.load(str(shutil.move("served[1]", in_tmp / "served")))
    assert len(served.weights) == len(load("runs/hidden[64]").weights)


def test_init_from_takes_the_newest_weights_of_a_run_that_went_on_and_was_killed(run, capsys):
    stale, checkpoints = saved_weights(run), Checkpoints(run)
    assert largest_difference(warm_start._read(run, None), stale) == 0
    last = checkpoints.newest()
    checkpoints.save(6, {key: value + 1 for key, value in last.values.items()}, last.progress)
    assert largest_difference(warm_start._read(run, None), checkpoints.newest().weights) == 0
    assert "step 6" in capsys.readouterr().out
    assert largest_difference(warm_start._read(run / "weights.npz", None), stale) == 0
    assert "older than the run's newest checkpoint" in capsys.readouterr().err
    for step in (4, 6):  # an older checkpoint does not take the place of weights.npz
        (run / f"checkpoints/step_{step:06d}/ckpt.index").unlink()
    assert largest_difference(warm_start._read(run, None), stale) == 0


@pytest.mark.parametrize("suffix", [".csv", ".json", ".md", ".html"])
def test_compare_replaces_its_own_output_and_nothing_else(run, suffix, capsys):
    Path(f"mine{suffix}").write_text("rank,score\n1,2\n")
    assert main(["compare", "run", f"--output=new.md,mine{suffix}"]) == 2
    assert "`compare` did not write it" in capsys.readouterr().err
    assert Path(f"mine{suffix}").read_text() == "rank,score\n1,2\n" and not Path("new.md").exists()
    other = ROOT / "tests/runs/format_1/run"
    for runs in (["run"], ["run", str(other)], ["run"]):
        assert main(["compare", *runs, f"--output=own{suffix}"]) == 0


def test_no_command_writes_over_what_it_or_the_run_reads(run, trained, capsys):
    Path("new").mkdir()
    Path("new/a.csv").write_text(TABLE)
    Path("link.csv").symlink_to(trained / "t.csv")
    predict = ["predict", "run", "--overwrite"]
    for argv in (
        ["compare", "run", f"--output={trained / 't.csv'}"],
        ["audit", "--config=run", "--output=run/run.json"],
        [*predict, "--dataset=new", "--output=link.csv"],
        [*predict, "--dataset=new", "--output=new/a.csv"],
        [*predict, "--dataset=new/*.csv", "--output=new/a.csv"],
        [*predict, "--dataset=a.csv", "--data_dir=new", "--output=new/a.csv"],
        [*predict, "--dataset=new", "--output=run/weights.npz"],
        [*predict, "--dataset=new", "--output=run/metrics.jsonl"],
    ):
        assert main(argv) == 2 and "Give another name" in capsys.readouterr().err, argv
    assert Path("new/a.csv").read_text() == (trained / "t.csv").read_text() == TABLE
    Path("encoder").mkdir()
    Path("encoder/saved_model.pb").touch()
    assert main(["export", "run", "--embeddings=encoder", "--output=encoder", "--overwrite"]) == 2
    assert "--embeddings" in capsys.readouterr().err
    outputs.refuse_inputs(Path("new/a.csv").resolve(), run, {"dataset": "new"}, is_earlier=True)


def entries(value, path=()):
    inside = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in inside:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from entries(item, (*path, key))


def damaged(content):
    """With each entry in turn missing, null, or of another type."""
    for *parents, key in entries(content):
        for value in (..., None, "x", 3, [[]], {"x": []}):
            changed = copy.deepcopy(content)
            holder = functools.reduce(operator.getitem, parents, changed)
            if type(holder[key]) is type(value):
                continue
            holder.pop(key) if value is ... else holder.__setitem__(key, value)
            yield (*parents, key, value), changed


SAMPLED = ("model", "labels", "keras")


class Reached(Exception):
    """The command has read what it needs of the file, and begins to build the model."""


def reached(*arguments, **keywords):
    raise Reached


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.json", "summary.json", "metrics.jsonl", "sweep.json"])
def test_no_damage_to_a_json_file_gives_a_traceback(run, trained, name, monkeypatch, capsys):
    monkeypatch.setattr("trainer.assembly.model_loading.load_task", reached)
    monkeypatch.setattr("trainer.run_folder.provenance._git", lambda folder: None)
    monkeypatch.setattr("trainer.base.imports.own_modules", lambda *_: {})
    path, commands = run / name, [["compare", "run", "--output=c.html"], ["report", "run"]]
    if name == "run.json":
        commands += [["--config=run", "--run_dir=run"], ["eval", "run"]]
        commands += [["predict", "run", f"--dataset={trained / 't.csv'}"]]
    if name == "sweep.json":
        path, commands = Path(name), [["compare", "."], ["compare", "run"]]
        runs = {
            n: {"point": "p", "seed": 0, "status": "failed", "error": "e"} for n in ("run", "b")
        }
        points = {"p": {"flags": {"steps": "1"}, "resolved": {"steps": "1"}}}
        book = {"format_version": 1, "preset": {}, "points": points, "runs": runs}
        path.write_text(json.dumps(book))
    text, raised = path.read_text(), []
    for what, content in damaged(json.loads(text.splitlines()[-1] if "jsonl" in name else text)):
        if {"experiment", "layout", "versions"} & set(what[:-2]) and what[-2] not in SAMPLED:
            continue  # the entries of each of these are checked alike
        path.write_text(json.dumps(content))
        for argv in commands:
            try:
                assert main(argv) in (0, 2)
            except Reached:
                pass
            except Exception as error:
                raised.append((what, argv[0], repr(error)))
        capsys.readouterr()
    assert not raised, "\n".join(map(str, raised))


def test_an_edited_layout_is_refused_with_or_without_its_checksum(run, capsys):
    content = json.loads((run / "run.json").read_text())
    content["data"]["layout"]["inputs"] = 3
    for words in ("is not as the run wrote it", "has 3 as data.layout.inputs"):
        (run / "run.json").write_text(json.dumps(content))
        assert main(["eval", "run"]) == 2 and words in capsys.readouterr().err
        content["data"].pop("layout_sha256", None)


def test_a_missing_or_mistyped_entry_is_named(run, capsys):
    content = json.loads((run / "run.json").read_text())
    del content["data"]["spec"]
    (run / "run.json").write_text(json.dumps(content))
    assert main(["export", "run", "--output=served"]) == 2
    assert "run.json has no entry data.spec" in capsys.readouterr().err
    (run / "run.json").write_text(json.dumps(content | {"devices": [0]}))
    with pytest.raises(UsageError, match=r"has 0 as devices\[0\], which must be text"):
        folder.read_description(run)
