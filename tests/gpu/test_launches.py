"""A device is given a few programs a step, however many variables the model has."""

import collections

import pytest

from tests.gpu import probes, watched
from tests.gpu.test_sample import small
from tests.support import toy

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]


def launches(on_gpus, flags):
    counts = collections.Counter()
    for (device, _), count in on_gpus(watched.training, flags, False).step.launches.items():
        counts[device] += count
    return counts


@pytest.mark.parametrize("towers", [2, 8])
@pytest.mark.parametrize("strategy", ["towers", "replicated", "mirrored"])
def test_cifar_cnn_has_at_most_15_a_device(on_gpus, strategy, towers):
    flags = small("cifar_cnn") | {"batch_size": 16, "strategy": strategy, "towers": towers}
    counts = launches(on_gpus, flags)
    print(strategy, towers, dict(counts))
    assert len(counts) == towers and max(counts.values()) <= 15


@pytest.mark.parametrize("strategy", ["towers", "mirrored"])
def test_they_do_not_grow_with_the_variables(on_gpus, strategy):
    flags = toy(data="plain_data", batch_size=16, optimizer="adam", strategy=strategy, towers=2)
    flags["model"] = f"{probes.__file__}:deep"
    few, many = (launches(on_gpus, flags | {"model_args": f"depth={n}"}) for n in (1, 8))
    assert few == many
