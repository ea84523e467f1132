import pkgutil

import pytest

from trainer.cli.main import main
from trainer.config.layers import PRESETS, read_flagfile
from trainer.experiments import made_up_texts
from trainer.sweeps import slots

FOR_A_GPU = ["sweep_cpu_gpu", "sweep_embedding"]
NAMES = ["sweep_strategies", "sweep_input", "sweep_precision", *FOR_A_GPU]


@pytest.mark.parametrize("name", NAMES)
def test_a_preset_opens_with_a_command_that_is_valid(name, in_tmp, monkeypatch, capsys):
    monkeypatch.setattr(slots, "count_gpus", lambda: int(name in FOR_A_GPU))
    command = (PRESETS / f"{name}.cfg").read_text().splitlines()[0].split()
    assert command[:6] == ["#", "python", "-m", "trainer", "sweep", f"--config={name}"]
    assert main([*command[4:], "--dry_run"]) == 0
    assert capsys.readouterr().out.count("waiting") >= 4
    assert main([f"--config={name}"]) == 2
    assert f"python -m trainer sweep --config={name}" in capsys.readouterr().err
    assert not list(in_tmp.iterdir())


@pytest.mark.parametrize("name", FOR_A_GPU)
def test_a_preset_that_needs_a_gpu_says_so_before_any_run(name, in_tmp, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["sweep", f"--config={name}"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert not list(in_tmp.iterdir())


def test_every_function_that_a_preset_names_exists():
    flags = [read_flagfile(path) for path in PRESETS.rglob("*.cfg")]
    names = [value for each in flags for value in each.values() if value.startswith("trainer.")]
    assert "trainer.experiments.made_up_texts:data" in names
    assert all(callable(pkgutil.resolve_name(name)) for name in names)


def test_the_made_up_texts_repeat_and_have_a_label_that_words_decide():
    texts, labels = made_up_texts.data(rows=500)
    assert texts.tolist() == made_up_texts.data(rows=500)[0].tolist()
    assert labels.tolist() == [int(bool({"w20", "w21"} & set(text.split()))) for text in texts]
    assert 0.05 < labels.mean() < 0.3
