"""Every strategy gives, on cards, the weights that accumulation gives on the CPU."""

import functools

import pytest

from tests.gpu import checks, watched
from tests.support import ROOT, TOYS, largest_difference, toy, trained_weights

pytestmark = pytest.mark.gpu

FAULTS = ROOT / "tests" / "audit" / "faults.py"
UPDATE = {"clip_norm": 0.5, "weight_decay": 0.01, "lr_schedule": "cosine", "warmup_steps": 2}
TOLERANCE = 5e-5


@functools.cache
def on_cpu(shards=2):
    return trained_weights(**toy(grad_accum=shards, xla="off", **UPDATE))


def spelled(flags):
    return "-".join(f"{name}={value}" for name, value in flags.items())


def assert_same_weights(run):
    assert all("GPU:" in device for device in run.json("summary.json")["devices"])
    assert largest_difference(run.weights(), on_cpu()) < TOLERANCE


def test_the_comparison_can_fail(train):
    assert largest_difference(train(toy(grad_accum=3, **UPDATE)).weights(), on_cpu()) > 1e-2


# With one card, the towers share it, and `mirrored` splits it in two.
@pytest.mark.parametrize(
    "flags",
    [
        {"grad_accum": 2},
        {"grad_accum": 2, "xla": "off", "input": "feed"},
        {"towers": 2, "input": "stream"},
        {"towers": 2, "variable_device": "CPU:0"},
        {"towers": 2, "place": "table=CPU:0"},
        {"towers": 2, "strategy": "replicated", "reduce": "ring"},
        {"towers": 2, "strategy": "mirrored", "reduce": "add_n", "gpu_memory_mb": 1024},
        {"local_workers": 2, "strategy": "multi_worker"},
    ],
    ids=spelled,
)
def test_one_card_gives_the_weights_of_the_cpu(train, flags):
    assert_same_weights(train(toy(**flags, **UPDATE), cards=1))


@pytest.mark.parametrize(
    "flags",
    [
        {"strategy": "replicated"},
        {"strategy": "replicated", "pack_bytes": 200},
        {"strategy": "mirrored"},
    ],
    ids=spelled,
)
def test_two_cards_sum_by_nccl_unasked(train, flags):
    run = train(toy(towers=2, **flags, **UPDATE), cards=2)
    assert_same_weights(run)
    collectives = {(each["op"], each["device"]) for each in run.json("audit.json")["collectives"]}
    assert collectives == {("NcclAllReduce", "GPU:0"), ("NcclAllReduce", "GPU:1")}


@pytest.mark.hardware
def test_two_workers_sum_by_nccl(train):
    flags = {"strategy": "multi_worker", "local_workers": 2, "reduce": "nccl"}
    assert_same_weights(train(toy(**flags, **UPDATE), cards=2))


@pytest.mark.parametrize("towers", [2, 3, 5])
def test_a_hierarchical_sum_loses_no_replica(on_gpus, towers):
    flags = toy(towers=towers, strategy="mirrored", reduce="hierarchical", xla="off")
    run = on_gpus(watched.training, flags, cards=towers)
    assert checks.gap(run.weights, watched.training(toy(grad_accum=towers, xla="off"))) < 1e-4


@pytest.mark.parametrize("xla", ["auto", "off"])
def test_a_fixed_order_gives_the_same_bits_on_any_number_of_cards(on_gpus, xla):
    flags = toy(reduce="ordered", xla=xla, **UPDATE)
    ways = {"grad_accum": 4}, {"towers": 2, "grad_accum": 2, "strategy": "replicated"}
    one, two = (on_gpus(watched.training, flags | way, cards=2) for way in ways)
    assert largest_difference(one.weights, two.weights) == 0 and one.figures == two.figures


@pytest.mark.parametrize(
    ("model", "data"),
    [("own_variable", f"{TOYS}:plain_data"), ("text_in_step", f"{FAULTS}:text_data")],
)
def test_a_model_that_needs_the_host_accumulates_on_a_card(on_gpus, model, data):
    flags = toy(grad_accum=2, validation_split=0.2) | {
        "model": f"{FAULTS}:{model}",
        "dataset": data,
    }
    assert checks.gap(on_gpus(watched.training, flags).weights, watched.training(flags)) < 1e-4
