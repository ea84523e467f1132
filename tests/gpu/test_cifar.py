"""The main job, `--model=cifar_cnn --towers=2`, on real CIFAR-10 and two GPUs."""

import functools

import numpy as np
import pytest

from tests.gpu import checks, watched

pytestmark = pytest.mark.gpu

# float16 is emulated on most CPUs, where the recipe's batch of 128 would take minutes.
BATCH = {"float32": 128, "float64": 16, "mixed_bfloat16": 16, "mixed_float16": 16}
ROUNDING = checks.ROUNDING_OF_CIFAR_CNN


def job(cifar10, precision="float32"):
    flags = {"model": "cifar_cnn", "data_dir": cifar10, "precision": precision, "tf32": "off"}
    return flags | {"batch_size": BATCH[precision], "steps": watched.STEPS}


@functools.cache
def on_cpu(cifar10, precision="float32"):
    return watched.training(job(cifar10, precision) | {"grad_accum": 2}, evaluate=False)


# test_sample.py has further pairs of these, on smaller data.
@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        ("towers", "float32"),
        ("towers", "mixed_bfloat16"),
        ("replicated", "float64"),
        ("mirrored", "mixed_float16"),
    ],
)
def test_it_has_the_cpus_weights_and_never_waits(on_gpus, subtests, cifar10, strategy, precision):
    flags = job(cifar10, precision) | {"towers": 2, "strategy": strategy}
    run = on_gpus(watched.training, flags, False, cards=2)
    assert (run.audit["towers"], run.audit["input"]) == (["GPU:0", "GPU:1"], "resident")
    assert checks.gap(run.weights, on_cpu(cifar10, precision)) < ROUNDING[precision]
    assert run.audit["host_bytes_per_step"] == 0
    checks.assert_no_wait(run, subtests)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_a_lost_tower_would_not_pass_for_rounding(on_gpus, cifar10, precision):
    flags = job(cifar10, precision) | {"towers": 2}
    run = on_gpus(watched.training_without_the_last_tower, flags, cards=2)
    assert checks.gap(run.weights, on_cpu(cifar10, precision)) > 2 * ROUNDING[precision]


def test_two_workers_with_a_card_each_do_too(train, cifar10, tmp_path):
    precision = "mixed_float16"
    flags = job(cifar10, precision) | {"strategy": "multi_worker", "local_workers": 2}
    few = tmp_path / "few.npz"  # the whole test set would take longer than the training
    np.savez(few, x=np.zeros((2, 32, 32, 3), "uint8"), y=np.arange(2))
    run = train(flags | {"test_dataset": few}, cards=2)
    assert all(device.endswith("GPU:0") for device in run.json("summary.json")["devices"])
    assert checks.gap(run.weights(), on_cpu(cifar10, precision)) < ROUNDING[precision]
    assert run.json("audit.json")["host_waits_per_step"] == 0
