"""Byte counts against those worked out by hand for toys.plain: 6 inputs, 5 hidden, 3 classes."""

import collections

import pytest

from tests.support import ROOT, toy
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.base import scopes

FAULTS = ROOT / "tests" / "audit" / "faults.py"
WEIGHTS = {"hidden/kernel": 120, "hidden/bias": 20, "logits/kernel": 60, "logits/bias": 12}
ALL_WEIGHTS = sum(WEIGHTS.values())
DATA = 101 * (6 * 4 + 8)


def sent(audit, kind):
    return {
        (t["source"], t["destination"], t["tensor"]): t["bytes"]
        for t in audit["transfers"]
        if t["kind"] == kind
    }


def totals(audit, *left_out):
    found = collections.Counter()
    for t in audit["transfers"]:
        if t["kind"] not in left_out:
            found[t["source"], t["destination"], t["kind"]] += t["bytes"]
    return dict(found)


@pytest.mark.parametrize("xla", ["off", "on"])
def test_towers_exchange_weights_and_gradients_and_no_activation(measure, xla):
    audit = measure(towers=2, xla=xla)
    assert sent(audit, "weights") == {("CPU:0", "CPU:1", p): n for p, n in WEIGHTS.items()}
    assert sent(audit, "gradients") == {("CPU:1", "CPU:0", p): n for p, n in WEIGHTS.items()}
    # The loss, the accuracy, and the count of labels that are out of range.
    assert totals(audit, "weights", "gradients", "control") == {("CPU:1", "CPU:0", "state"): 3 * 8}
    assert all(transfer["expected"] for transfer in audit["transfers"])
    layers = {t["tensor"]: t["layer"] for t in audit["transfers"] if t["tensor"] in WEIGHTS}
    assert layers == {path: path.partition("/")[0] for path in WEIGHTS}
    assert (audit["host_bytes_per_step"], audit["moved"], audit["findings"]) == (0, [], [])

    home, other = audit["devices"]
    assert home["variable_bytes_by_role"]["weights"] == ALL_WEIGHTS
    assert home["variable_bytes_by_role"]["optimizer"] == ALL_WEIGHTS  # the velocities
    assert (other["name"], other["variable_bytes"]) == ("CPU:1", DATA)
    assert 10 < other["ops"] < home["ops"]


def test_under_place_only_the_boundary_crosses(measure):
    audit = measure(place="logits=CPU:1")
    assert totals(audit, "control") == {
        ("CPU:0", "CPU:1", "activation"): 13 * 5 * 4,
        ("CPU:1", "CPU:0", "activation"): 13 * 3 * 4,
        ("CPU:0", "CPU:1", "activation_gradient"): 13 * 3 * 4,
        ("CPU:1", "CPU:0", "activation_gradient"): 13 * 5 * 4,
    }
    assert all(transfer["expected"] for transfer in audit["transfers"])
    assert audit["devices"][1]["variable_bytes_by_role"]["weights"] == 60 + 12
    assert audit["moved"] == []


def test_a_ring_sends_twice_the_gradient_less_a_share(measure):
    audit = measure(strategy="replicated", towers=3, reduce="ring", pack_bytes=1000)
    assert sum(sent(audit, "gradients").values()) == 2 * (3 - 1) * ALL_WEIGHTS
    assert {key[:2] for key in sent(audit, "gradients")} == {
        ("CPU:0", "CPU:1"),
        ("CPU:1", "CPU:2"),
        ("CPU:2", "CPU:0"),
    }
    assert sent(audit, "weights") == {}


def test_fed_rows_are_counted_by_the_step_and_not_by_the_window(measure, predict):
    row = 8 * 8 * 3 + 3 * 8  # uint8 pixels; label, id and epoch
    assert measure(data="image_data", input="stream")["host_bytes_per_step"] == 13 * row
    audit = predict(data="image_data", input="feed", towers=2, augment="flip,shift")
    assert audit["host_bytes_per_step"] == 13 * row
    assert totals(audit, "weights", "gradients", "state", "control") == {
        ("CPU:0", "GPU:0", "input"): 7 * row,
        ("CPU:0", "GPU:1", "input"): 6 * row,
    }
    assert (audit["findings"], audit["moved"]) == ([], [])


def test_variables_on_the_host_are_uploaded_to_each_gpu(predict):
    audit = predict(devices="GPU:0,GPU:3", variable_device="CPU:0")
    assert [device["name"] for device in audit["devices"]] == ["CPU:0", "GPU:0", "GPU:3"]
    assert (audit["host_bytes_per_step"], audit["findings"]) == (2 * ALL_WEIGHTS, [])


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("plain", {"strategy": "mirrored", "reduce": "add_n"}),
        ("plain", {"variable_device": "balanced", "optimizer": "adam", "clip_norm": "1"}),
        ("mixed", {"place": "table={0}:3,norm={0}:1"}),
    ],
)
def test_the_prediction_agrees_with_tensorflows_own_placement(measure, predict, model, flags):
    def on(kind):
        spelled = flags | {"devices": "{0}:1,{0}:2", "model": model, "data": f"{model}_data"}
        return {name: value.format(kind) for name, value in spelled.items()}

    placed, predicted = measure(**on("CPU")), predict(**on("GPU"))
    renamed = {
        (source.replace("CPU", "GPU"), destination.replace("CPU", "GPU"), kind): count
        for (source, destination, kind), count in totals(placed, "control").items()
    }
    assert renamed and totals(predicted, "control") == renamed
    for audit in (placed, predicted):
        assert all(transfer["expected"] for transfer in audit["transfers"])
        assert (audit["moved"], audit["findings"]) == ([], [])


def test_a_loop_that_xla_holds_whole_has_its_ops_counted(measure):
    audit = measure(xla="on")
    (device,) = audit["devices"]
    assert (audit["xla"], audit["transfers"], device["name"]) == ("loop", [], "CPU:0")
    assert device["ops"] > 50


def test_each_towers_passes_are_on_its_own_device():
    with open_experiment(Config(**toy("plain", "plain_data", towers=2, xla="off"))) as experiment:
        experiment.compile()
    (graphs,) = experiment.loop.placed
    found = {
        (origin.tower, origin.phase, node.device[-5:])
        for part in graphs.partition_graphs
        for node in part.node
        if (origin := scopes.origin(node.name)).layer and "MatMul" in node.op
    }
    assert found == {(n, phase, f"CPU:{n}") for n in (0, 1) for phase in ("forward", "backward")}


def test_gradients_out_of_fused_ops_and_inner_loops_are_known(measure):
    audit = measure(f"{FAULTS}:convolution_and_loop", "image_data", towers=2)
    assert sent(audit, "gradients") == {
        ("CPU:1", "CPU:0", path): count for (*_, path), count in sent(audit, "weights").items()
    }
    assert len(sent(audit, "gradients")) == 5
    assert all(transfer["expected"] for transfer in audit["transfers"])


def test_ops_that_are_elsewhere_than_asked(measure, predict):
    (moved,) = measure(f"{FAULTS}:own_variable", towers=2)["moved"]
    assert (moved["layer"], moved["asked"], moved["ran"]) == ("planted", "CPU:1", "CPU:0")
    assert moved["why"] == "it runs beside offsets"
    (moved,) = predict(f"{FAULTS}:own_device", xla="on")["moved"]
    assert (moved["asked"], moved["ran"]) == ("CPU:0", "GPU:0")
    assert "XLA ignores" in moved["why"]
