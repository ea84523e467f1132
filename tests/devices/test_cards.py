"""From TensorFlow's numbers to CUDA's and NVML's, with all three played by the test."""

import os
import types
import uuid

import pytest
import tensorflow as tf

from tests import toys
from tests.support import toy
from trainer import Config, UsageError, train
from trainer.base import internals
from trainer.devices import cards, driver, nvml, setup

GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(4)]
UUIDS = [uuid.UUID(int=number + 1) for number in range(4)]


@pytest.fixture
def visible(monkeypatch):
    """TensorFlow's list of visible GPUs. CUDA's card n has n + 1 GB, and card 3 is a MIG slice."""
    gpus = list(GPUS)

    def get_device(device, ordinal):
        device._obj.value = ordinal
        return 0 if ordinal < len(UUIDS) else 101

    def get_uuid(raw, device):
        raw.raw = UUIDS[device.value].bytes
        return 0

    def by_uuid(name):
        return {f"{'MIG' if n == 3 else 'GPU'}-{each}": n for n, each in enumerate(UUIDS)}[name]

    cuda = types.SimpleNamespace(cuInit=lambda _: 0, cuDeviceGet=get_device)
    cuda.cuDeviceGetUuid = get_uuid
    management = types.SimpleNamespace(
        NVMLError=KeyError,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceGetMemoryInfo=lambda n: types.SimpleNamespace(total=(n + 1) << 30, free=0),
        nvmlDeviceGetUtilizationRates=lambda n: types.SimpleNamespace(gpu=n),
    )
    monkeypatch.setattr(driver, "_library", lambda: cuda)
    monkeypatch.setattr(nvml, "_library", lambda: management)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: list(gpus))
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda kept, kind: gpus.__setitem__(slice(None), kept)
    )
    return gpus


def test_nvml_is_asked_by_the_uuid_that_cuda_gives(visible):
    assert [nvml.card(ordinal).total_mb for ordinal in range(4)] == [1024, 2048, 3072, 4096]
    assert nvml.card(4) is None


def test_hidden_and_split_cards_shift_tensorflow_s_numbers(visible, monkeypatch):
    del visible[:2]
    parts = {GPUS[2]: ["half", "half"]}
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", parts.get)
    assert [cards.behind(f"GPU:{n}").total_mb for n in range(3)] == [3072, 3072, 4096]
    assert cards.behind("GPU:3") is None
    assert cards.identity("GPU:1") == str(UUIDS[2])


@pytest.mark.parametrize(
    ("flags", "place", "sharers", "own", "grows"),
    [
        ({"towers": 2}, 1, 2, [2, 3], False),
        ({"devices": "GPU:1"}, 1, 2, [2, 3], False),
        ({}, 2, 3, [2], False),
        ({}, 5, 6, [1], True),
        ({"devices": "GPU:3"}, 1, 2, [0, 1, 2, 3], True),
    ],
)
def test_workers_on_one_machine_divide_its_cards(
    visible, monkeypatch, flags, place, sharers, own, grows
):
    monkeypatch.setattr(internals, "runtime_started", lambda: False)
    monkeypatch.setattr(os, "environ", {})
    setup.take_share_of_gpus(Config(**flags), place, sharers)
    assert cards.visible() == own
    assert ("TF_FORCE_GPU_ALLOW_GROWTH" in os.environ) == grows


def test_tf32_needs_a_gpu_tower_and_float32(visible):
    def check(**flags):
        setup.check_tf32(Config(**flags), setup.plan(Config(**flags)))

    check(tf32="on")
    with pytest.raises(UsageError, match="--tf32=on would have no effect: --precision=float64"):
        check(tf32="on", precision="float64")
    with pytest.raises(UsageError, match="no tower is on one"):
        check(tf32="on", devices="CPU:0")


def test_a_run_with_tf32_and_no_gpu_is_refused(tmp_path):
    with pytest.raises(UsageError, match="--tf32=on would have no effect"):
        train(Config(model="mlp", dataset="fashion_sample", tf32="on", run_dir=tmp_path))


@pytest.mark.parametrize("callers", [True, False])
@pytest.mark.parametrize("flag", ["auto", "off"])
def test_tf32_follows_the_caller_s_setting_which_is_given_back(tmp_path, callers, flag):
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []

    def build(spec):
        seen.append(is_on())
        return toys.plain(spec)

    flags = toy(data="plain_data", steps=1, xla="off", tf32=flag, run_dir=tmp_path)
    with setup.tf32_as("on" if callers else "off"):
        train(Config(**flags | {"model": build}))
        assert (seen, is_on()) == ([callers and flag == "auto"], callers)
