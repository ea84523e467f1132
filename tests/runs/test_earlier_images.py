"""Runs on image folders that began when their splits and their depth were misread."""

import json

import numpy as np
from PIL import Image

from tests.support import largest_difference, saved_weights
from trainer.cli.main import main


def test_it_resumes_and_evaluates_as_it_began(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    scans = np.random.default_rng(0).integers(0, 4096, (8, 4, 4), np.uint16)
    for row, scan in enumerate(scans):
        folder = tmp_path / "pets" / ("trainset", "testset")[row // 4] / ("cat", "dog")[row % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan).save(folder / f"{row}.png")
    flags = ["--model=mlp", "--steps=4", "--batch_size=2", "--xla=off", "--test_split=0.25"]
    flags.append(f"--dataset={tmp_path}/pets")
    run = tmp_path / "run"
    with monkeypatch.context() as earlier:
        earlier.setattr("trainer.input.sources.image_folders._level_of_splits", lambda *_: (0, {}))
        earlier.setattr("trainer.input.sources.picture_columns.Decoding._bits", lambda *_: 16)
        assert main([*flags, f"--run_dir={tmp_path}/whole"]) == 0
        assert main([*flags, f"--run_dir={run}", "--stop_after=2"]) == 0
    description = json.loads((run / "run.json").read_text())
    del description["data"]["layout"]["pictures"], description["data"]["layout_sha256"]
    (run / "run.json").write_text(json.dumps(description))
    capsys.readouterr()

    assert main([*flags, f"--run_dir={run}"]) == 0
    said = capsys.readouterr()
    assert "classes  2: testset, trainset" in said.out
    assert "were not known as splits" in said.err and "This run began so" in said.err
    assert not largest_difference(saved_weights(run), saved_weights(tmp_path / "whole"))
    assert main(["eval", str(run)]) == 0
    assert "not as it was in training" not in capsys.readouterr().err
