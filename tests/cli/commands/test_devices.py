import json

import pytest
import tensorflow as tf

from trainer.cli.main import main
from trainer.devices import driver, inventory, nvml
from trainer.devices.driver import Driver, Package

SECOND_CARD = tf.config.PhysicalDevice("/physical_device:GPU:1", "GPU")
WORKING = Driver("12.8", 2, None)
NO_DEVICE = Driver("12.8", 0, "CUDA_ERROR_NO_DEVICE")
HEALTHY = inventory.Machine(
    "Linux", True, None, WORKING, {"nvidia-cudnn-cu12": Package("9", "9.1")}
)


def test_it_lists_the_logical_devices_of_a_run_and_says_why_there_is_no_gpu(capsys):
    assert main(["devices", "--towers=3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(d["name"], d["of"], d["towers"]) for d in found["logical"]] == [
        (f"CPU:{number}", "CPU:0", [number]) for number in range(3)
    ]
    assert found["versions"]["tensorflow"] == tf.__version__
    assert 0 < found["physical"][0]["free_mb"] < found["physical"][0]["memory_mb"]
    assert main(["devices"]) == 0
    assert f"No GPU. {found['no_gpu'][0]['cause']}" in capsys.readouterr().out


def test_a_card_and_its_parts(capsys, monkeypatch):
    details = {"device_name": "Some Card", "compute_capability": (8, 6)}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [SECOND_CARD])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: details)
    monkeypatch.setattr(nvml, "card", {1: nvml.Card(8000, 7000, 0)}.get)
    assert main(["devices", "--strategy=mirrored", "--towers=2", "--gpu_memory_fraction=0.5"]) == 0
    said = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "GPU:0 Some Card 8,000 MB 7,000 MB 8.6" in said
    assert "GPU:1 GPU:0 2,000 MB 1" in said
    assert not any("No GPU" in line for line in said)


@pytest.mark.parametrize(
    ("change", "codes", "words"),
    [
        ({"cuda_build": False}, ["cpu_only_build"], "and-cuda"),
        ({"driver": None}, ["no_driver"], "--gpus all"),
        ({"driver": None, "system": "WSL"}, ["no_driver"], "none inside WSL"),
        ({"driver": None, "visible": ""}, ["hidden", "no_driver"], "CUDA_VISIBLE_DEVICES=''"),
        ({"driver": NO_DEVICE, "visible": "-1"}, ["hidden"], "Unset it"),
        ({"driver": NO_DEVICE, "visible": "7"}, ["hidden"], "'7'"),
        ({"driver": NO_DEVICE}, ["no_card"], "nvidia-smi"),
        ({"driver": Driver("12.8", 0, "CUDA_ERROR_UNKNOWN")}, ["driver_error"], "ERROR_UNKNOWN"),
        ({"packages": {"nvidia-x": Package("9", None)}}, ["missing_libraries"], "nvidia-x"),
        ({"visible": "0"}, ["unusable"], "LD_LIBRARY_PATH"),
        ({"system": "Windows"}, ["platform"], "WSL 2"),
        ({"system": "Darwin"}, ["platform"], "macOS"),
    ],
)
def test_why_there_is_no_gpu(change, codes, words):
    reasons = inventory.why_no_gpu(HEALTHY._replace(**change))
    assert [reason.code for reason in reasons] == codes
    assert words in reasons[0].cause + reasons[0].remedy


@pytest.mark.parametrize(
    ("capability", "cudnn", "warned"),
    [
        ((7, 0), "9.11.0.98", True),
        ((6, 0), "9.17.1.4", True),
        ((7, 0), "9.10.2.21", False),
        ((7, 0), None, False),
        ((7, 5), "9.17.1.4", False),
        ((12, 0), "9.17.1.4", False),
    ],
)
def test_a_card_that_cudnn_has_dropped(capsys, monkeypatch, capability, cudnn, warned):
    details = {"device_name": "Some Card", "compute_capability": capability}
    packages = {"nvidia-cudnn-cu12": Package("9.10.2.21", cudnn)}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [SECOND_CARD])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: details)
    monkeypatch.setattr(driver, "cuda_packages", lambda: packages)
    assert main(["devices"]) == 0
    remedy = "Remedy: pip install 'nvidia-cudnn-cu12>=9.10.2.21,<9.11'"
    assert (remedy in capsys.readouterr().out) == warned


def test_the_cuda_packages_are_those_that_tensorflow_asks_for(monkeypatch):
    wanted = ['nvidia-made-up-cu12<10.0,>=9.10.2; extra == "and-cuda"', "numpy>=1.26"]
    monkeypatch.setattr(driver.importlib.metadata, "requires", lambda name: wanted)
    assert driver.cuda_packages() == {"nvidia-made-up-cu12": Package("9.10.2", None)}


def test_a_memory_flag_with_no_gpu_is_refused(capsys):
    assert main(["devices", "--gpu_memory_mb=100"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
