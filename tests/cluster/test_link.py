import json

import pytest

from trainer import Config, UsageError
from trainer.cluster import link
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
