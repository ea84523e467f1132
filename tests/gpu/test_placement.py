"""Where TensorFlow really put a run, by its audit.json."""

import pytest

from tests.support import toy

pytestmark = pytest.mark.gpu


def holders(audit, role):
    """The devices that hold variables of this role."""
    return {d["name"] for d in audit["devices"] if d["variable_bytes_by_role"].get(role)}


def routes(audit, kind):
    return {(t["source"], t["destination"]) for t in audit["transfers"] if t["kind"] == kind}


@pytest.mark.parametrize("xla", ["auto", "off"])
def test_a_default_run_stays_on_the_card(train, xla):
    flags = {"model": "cifar_fast", "dataset": "fashion_sample", "batch_size": 32, "steps": 3}
    audit = train(flags | {"xla": xla}).json("audit.json")
    assert (audit["predicted"], audit["towers"], audit["input"]) == (False, ["GPU:0"], "resident")
    assert audit["xla"] == {"auto": "step", "off": "off"}[xla]
    for role in ("weights", "state", "optimizer", "data"):
        assert holders(audit, role) == {"GPU:0"}, role
    assert audit["findings"] == []
    assert audit["host_bytes_per_step"] < 28 * 28  # not one image


def test_variables_on_the_host_travel_each_step(train):
    audit = train(toy("plain", "plain_data", variable_device="CPU:0")).json("audit.json")
    assert holders(audit, "weights") == holders(audit, "optimizer") == {"CPU:0"}
    assert routes(audit, "weights") == {("CPU:0", "GPU:0")}
    assert routes(audit, "gradients") == {("GPU:0", "CPU:0")}


def test_a_pinned_table_stays_on_the_host(train):
    audit = train(toy(place="table=CPU:0")).json("audit.json")
    held = {d["name"]: d["variable_bytes_by_role"].get("weights") for d in audit["devices"]}
    assert held["CPU:0"] == 11 * 4 * 4
    assert held["GPU:0"] > 0
    assert not routes(audit, "weights")


@pytest.mark.parametrize(
    ("strategy", "homes"),
    [("towers", {"GPU:0"}), ("replicated", {"GPU:0", "GPU:1"}), ("mirrored", {"GPU:0", "GPU:1"})],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_tower_gets_a_card(train, strategy, homes):
    audit = train(toy(strategy=strategy, towers=2), cards=2).json("audit.json")
    assert audit["towers"] == ["GPU:0", "GPU:1"]
    assert holders(audit, "data") == {"GPU:0", "GPU:1"}
    assert holders(audit, "weights") == homes
