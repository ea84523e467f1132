"""--precision=auto: what it chooses, and that a run keeps the choice on any machine."""

import json

import pytest
import tensorflow as tf

from tests.support import as_argv, largest_difference, saved_weights, toy
from trainer import Config, train
from trainer.assembly import precision
from trainer.cli.main import main
from trainer.config import layers
from trainer.devices import half_precision
from trainer.devices.layout import Layout
from trainer.sweeps import plan, runner

BF16, F16 = "mixed_bfloat16", "mixed_float16"
MODERN, OLD = {"avx2", "avx512f", "avx512_bf16"}, {"avx2"}
ONE_CPU = Layout(("CPU:0",), 1, (), "")
AUTO = Config(precision="auto")


@pytest.fixture
def cpu(monkeypatch):
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "TF_ENABLE_ONEDNN_OPTS"):
        monkeypatch.delenv(name, raising=False)
    return lambda features: monkeypatch.setattr(half_precision, "cpu_features", lambda: features)


def short(**flags):
    return toy("plain", "plain_data", steps=4, xla="off", **flags)


@pytest.mark.parametrize(
    ("features", "environment", "expected"),
    [
        (MODERN, {}, BF16),
        (MODERN, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, BF16),
        (MODERN, {"ONEDNN_MAX_CPU_ISA": "AVX2"}, "float32"),
        (MODERN, {"DNNL_MAX_CPU_ISA": "avx512_core_vnni"}, "float32"),
        (MODERN, {"TF_ENABLE_ONEDNN_OPTS": "0"}, "float32"),
        (OLD, {}, "float32"),
        ({"asimdhp", "bf16"}, {}, "float32"),
        (None, {}, "float32"),
    ],
)
def test_a_cpu_gets_bfloat16_only_if_onednn_can_use_its_instructions(
    cpu, monkeypatch, features, environment, expected
):
    cpu(features)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert precision.choose(AUTO, ONE_CPU).name == expected


@pytest.mark.parametrize(
    ("cards", "devices", "expected"),
    [
        ([(9, 0)], "GPU:0", BF16),
        ([(7, 5)], "GPU:0", F16),
        ([(6, 1)], "GPU:0", "float32"),
        ([(8, 0), (7, 0)], "GPU:0 GPU:1", F16),
        ([(6, 1), (8, 0)], "GPU:1", BF16),
        ([(8, 0)], "GPU:0 CPU:0", "float32"),
    ],
)
def test_gpus_get_what_all_the_run_s_devices_have(cpu, monkeypatch, cards, devices, expected):
    cpu(OLD)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: cards)
    details = lambda card: {"compute_capability": card}  # noqa: E731
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details)
    layout = Layout(tuple(devices.split()), 1, ((),) * len(cards), "")
    assert precision.choose(AUTO, layout).name == expected


def test_a_prediction_for_gpus_is_not_for_this_cpu(cpu):
    cpu(OLD)
    imagined = Layout(("CPU:1",), 2, (), "", stands_for={"CPU:1": "GPU:0"})
    assert precision.choose(AUTO, imagined).name == BF16


@pytest.mark.parametrize(
    ("machines", "expected"), [((MODERN, OLD), "float32"), ((MODERN, MODERN), BF16)]
)
def test_workers_on_unlike_machines_agree(cpu, machines, expected):
    messages = []
    for features in machines:
        cpu(features)
        precision.choose(AUTO, ONE_CPU, lambda own: messages.append(own) or [own])
    for features in machines:
        cpu(features)
        assert precision.choose(AUTO, ONE_CPU, lambda own: messages).name == expected


def test_a_run_keeps_its_choice_on_another_machine(cpu, in_tmp, capsys):
    cpu(MODERN)
    train(Config(**short(precision=BF16, run_dir="whole")))
    train(Config(**short(precision="auto", run_dir="run", stop_after=2)))
    assert json.loads((in_tmp / "run/run.json").read_text())["experiment"]["precision"] == BF16
    assert layers.read_flagfile(in_tmp / "run/flags.cfg")["precision"] == BF16

    cpu(OLD)
    chief = []
    precision.choose(AUTO.replace(run_dir="run"), ONE_CPU, lambda own: chief.append(own) or [own])
    assert precision.choose(AUTO, ONE_CPU, lambda own: [*chief, own]).name == BF16
    capsys.readouterr()
    train(Config(**short(precision="auto", run_dir="run")))
    told = capsys.readouterr()
    assert f"chose {BF16}: the run began in it" in told.out and "has to emulate" in told.err
    assert largest_difference(saved_weights("run"), saved_weights("whole")) == 0
    assert main(["export", "run", "--precision=auto", "--output=model.keras"]) == 0


def test_verify_and_audit_get_a_definite_precision(cpu, in_tmp, capsys):
    cpu(OLD)
    flags = as_argv(toy("plain", "plain_data", steps=1, precision="auto"))
    assert main(["verify", *flags, "--only=repeat"]) == 0
    assert "way                   float32" in capsys.readouterr().out
    assert main(["audit", *flags, "--xla=off"]) == 0


def sweep(preset):
    return plan.make([{}], {}, preset, 2, lambda config: None, skip_invalid=False)


def test_a_sweep_s_later_seeds_take_the_choice_of_its_first(cpu, in_tmp):
    cpu(MODERN)
    planned = sweep(short(precision="auto"))
    first, second = planned.runs()
    assert "precision" not in runner.flags(planned, in_tmp, *second)
    train(Config(**short(precision="auto", run_dir=first[0], stop_after=1)))
    assert runner.flags(planned, in_tmp, *second)["precision"] == BF16


def test_no_preset_names_a_mixed_precision():
    for path in layers.PRESETS.glob("*.cfg"):
        assert "mixed" not in layers.read_flagfile(path).get("precision", ""), path
