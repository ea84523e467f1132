import json

import pytest

from trainer import Config, UsageError
from trainer.cluster import link, slurm
from trainer.devices import cards
from trainer.devices.layout import plan


def agreed(monkeypatch, reduce, other, **flags):
    """What a chief with the cards `a` and `b` decides, given the other worker's offer."""
    monkeypatch.setattr(cards, "identity", {"GPU:0": "a", "GPU:1": "b"}.get)
    layout = plan(Config(**flags), [8000] * 2)
    return link.agree(reduce, layout, lambda own: [own, json.dumps([reduce, *other]).encode()])


@pytest.mark.parametrize(
    ("reduce", "flags", "other", "expected"),
    [
        ("auto", {"towers": 2}, (True, ["c", "d"]), ("GPU:0", "nccl")),
        ("auto", {"devices": "GPU:1"}, (True, ["a"]), ("GPU:1", "nccl")),
        ("ring", {}, (True, ["c"]), ("GPU:0", "ring")),
        ("auto", {"towers": 2}, (True, ["c", "b"]), ("GPU:0", "ring")),
        ("auto", {"towers": 3}, (True, ["c", "d", "e"]), ("GPU:0", "ring")),
        ("auto", {}, (False, []), ("CPU:0", "ring")),
    ],
)
def test_auto_is_nccl_only_if_every_replica_has_its_own_card(
    monkeypatch, reduce, flags, other, expected
):
    assert agreed(monkeypatch, reduce, other, **flags) == expected


def test_nccl_on_a_shared_card_is_refused(monkeypatch):
    with pytest.raises(UsageError, match="workers 0 and 1 share a card. Use --reduce=ring"):
        agreed(monkeypatch, "nccl", (True, ["a"]))


def test_cards_that_slurm_hides_from_each_other_get_the_ring(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    (tmp_path / "nvidia1").symlink_to("cannot be opened")
    monkeypatch.setattr(slurm, "_CARDS", f"{tmp_path}/nvidia[0-9]*")
    for on_node, wanted in (("1", "nccl"), ("2", "ring")):
        monkeypatch.setenv("SLURM_GPUS_ON_NODE", on_node)
        offers = [link.Offer("auto", True, [card], slurm.hides_cards()) for card in "ab"]
        assert link.algorithm(offers) == wanted
    with pytest.raises(UsageError, match="--gpus-per-node"):
        link.algorithm([offer._replace(reduce="nccl") for offer in offers])
