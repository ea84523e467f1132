"""What each start of a run says, and what it adds to the folder."""

import json
import re

from tests.support import toy
from trainer import Config, train
from trainer.assembly import model_loading
from trainer.cli.main import main
from trainer.devices import layout

FLAGS = toy("plain", "plain_data", xla="off", steps=4)


def test_a_change_of_reduce_dtype_on_a_resume_is_told(tmp_path, capsys):
    def warnings(step, **flags):
        train(Config(**FLAGS, towers=2, run_dir=tmp_path, stop_after=step, **flags))
        return capsys.readouterr().err

    half = {"strategy": "replicated", "reduce_dtype": "float16"}
    assert "--reduce_dtype" not in warnings(1, **half) + warnings(2, **half)
    assert "--reduce_dtype was float16 at the last start and is not set now" in warnings(3)


def test_run_json_keeps_every_start(tmp_path, monkeypatch):
    train(Config(**FLAGS, run_dir=tmp_path, stop_after=1))
    first = json.loads((tmp_path / "run.json").read_text())
    monkeypatch.setattr("trainer.__version__", "9.9")
    monkeypatch.setattr("trainer.run_folder.provenance._git", lambda folder: {"commit": "later"})
    train(Config(**FLAGS, run_dir=tmp_path, towers=2))
    described = json.loads((tmp_path / "run.json").read_text())
    one, two = described.pop("starts")
    assert [one] == first.pop("starts") and described == first
    assert (one["step"], one["devices"], one["git"]) == (0, ["CPU:0"], first["git"])
    assert (two["step"], two["devices"], two["git"]) == (1, ["CPU:0", "CPU:1"], {"commit": "later"})
    assert two["versions"] == one["versions"] | {"trainer": "9.9"}


def test_a_run_goes_on_after_warning_of_flags_with_no_effect(tmp_path, capsys):
    idle = {"variable_device": "balanced", "reshard": True, "stop_after": 5, "lr_decay_epochs": 9}
    summary = train(Config(**FLAGS, **idle, lr_schedule="step", run_dir=tmp_path))
    told = re.findall(r"warning: --(\w+)=\S+ has no", capsys.readouterr().err)
    assert summary["status"] == "finished" and told == list(idle)
    assert main(["eval", str(tmp_path), "--variable_device=balanced"]) == 0
    assert "--variable_device=balanced has no" in capsys.readouterr().err


def test_the_devices_are_planned_once_and_no_flag_changes_once_the_model_is_built(
    tmp_path, monkeypatch
):
    events = []

    def note(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: events.append(name) or stock(*a, **k))

    flags = toy("plain", "plain_data", xla="off", precision="auto", run_dir=tmp_path, steps=2)
    train(Config(**flags, towers=2, stop_after=1))
    for owner, name in ((layout, "plan"), (Config, "replace"), (model_loading, "load_task")):
        note(owner, name)
    train(Config(**flags))
    assert events.count("plan") == 1 and "replace" in events and events[-1] == "load_task"
