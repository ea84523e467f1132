"""A resume and a finished sweep say what has been replaced."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import as_argv, toy
from trainer import Config, train
from trainer.base import imports
from trainer.cli.main import main
from trainer.run_folder import provenance
from trainer.sweeps import staleness

FILES = {
    "own_model.py": """
import keras
from own_blocks import wide

def build(spec):
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(wide.WIDTH, name="logits")])
""",
    "own_blocks/__init__.py": "import os, numpy",
    "own_blocks/wide.py": "from . import sizes\nWIDTH = sizes.CLASSES",
    "own_blocks/sizes.py": "CLASSES = 2",
    "own_blocks/unused.py": "",
    "own_data.py": """
import numpy as np
from trainer import Dataset, Generated

def batches(steps):
    for step in steps:
        yield np.full((13, 6), 1.0, "float32"), np.arange(13) % 2

def data():
    return Dataset(Generated(batches), class_names=("cat", "dog"))
""",
}
FLAGS = toy(xla="off") | {"model": "own_model.py:build", "dataset": "own_data.py:data"}


@pytest.fixture
def project(in_tmp, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_blocks").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield in_tmp
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_a_package_that_pip_put_on_the_path_is_a_library_and_a_module_beside_it_is_not(project):
    for name, text in {
        "vendor/own_library/__init__.py": "",
        "vendor/own_library-1.0.dist-info/RECORD": "own_library/__init__.py,,",
        "vendor/own_notes.py": "",
        "own_main.py": "import own_library, own_notes",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sys.path.append(str(project / "vendor"))
    assert list(imports.own_modules(project / "own_main.py", "")) == ["own_notes"]


def test_own_modules_are_found_without_running_them_and_libraries_are_left_out(project):
    Path("own_blocks/sizes.py").write_text("raise SystemExit\nfrom .wide import WIDTH")
    found = imports.own_modules(project / "own_model.py", "")
    assert list(found) == ["own_blocks", "own_blocks.sizes", "own_blocks.wide"]


def test_a_resume_names_each_change(project, capsys):
    def resumed(step):
        train(Config(**FLAGS, run_dir="run", stop_after=step))
        return capsys.readouterr().err

    assert resumed(1) + resumed(2) == ""
    edit("own_blocks/sizes.py", "2", "1 + 1")
    edit("own_data.py", "1.0", "2.0")
    said = resumed(3)
    assert "The module own_blocks.sizes, which the model imports, has changed" in said
    assert "The generator's code has changed" in said and "first batch is not" in said
    assert said.count("warning") == 3


def test_a_run_with_no_record_of_its_modules_is_judged_from_its_first_resume(project):
    then = provenance.of_code(Config(**FLAGS))
    edit("own_blocks/sizes.py", "2", "1 + 1")
    now, old = provenance.of_code(Config(**FLAGS)), {"model_sha256": then["model_sha256"]}
    assert provenance.edits(old | {"starts": [{"code": {}}]}, now) == []
    assert len(provenance.edits(old | {"starts": [{"code": {}}, then]}, now)) == 1


def test_one_replaced_example_or_a_lost_file_is_noticed_for_a_sweep(project):
    inputs, labels = np.zeros((500, 6), "float32"), np.arange(500) % 2
    np.savez("data.npz", x_train=inputs, y_train=labels)
    flags = FLAGS | {"dataset": "data.npz", "steps": 1}
    train(Config(**flags, run_dir="run"))
    assert staleness.of_data({"run": flags}) == []
    inputs[3] = 1  # between the examples of the fingerprint's sample
    np.savez("data.npz", x_train=inputs, y_train=labels)
    assert staleness.of_data({"run": flags}) == ["The data has changed"]
    Path("data.npz").unlink()
    assert "cannot be read" in staleness.of_data({"run": flags})[0]


@pytest.mark.slow
def test_a_finished_sweep_is_refused_for_new_data_and_code(project, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    np.savez("data.npz", x_train=np.zeros((50, 6), "float32"), y_train=np.arange(50) % 2)
    argv = ["sweep", *as_argv(FLAGS | {"dataset": "data.npz"}), "--seeds=1", "--run_dir=s[1]"]
    assert main(argv) == main(argv) == 0
    assert "changed" not in capsys.readouterr().err
    np.savez("data.npz", x_train=np.ones((50, 6), "float32"), y_train=np.arange(50) % 2)
    edit("own_blocks/sizes.py", "2", "1 + 1")
    assert main(argv) == 2
    said = capsys.readouterr().err
    assert "The data has changed since 1 run finished" in said and "own_blocks.sizes" in said
    assert json.loads(Path("s[1]/comparison.json").read_text())["groups"][0]["rank"] == 1
