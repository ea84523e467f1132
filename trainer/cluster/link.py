"""Chooses, alike on every worker, where the step's collectives run and by which algorithm."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer.base import device_names
from trainer.base.errors import UsageError
from trainer.cluster import slurm
from trainer.devices import cards
from trainer.devices.layout import Layout


class Offer(NamedTuple):
    """What one worker tells the others."""

    reduce: str  # its flag
    on_gpu: bool  # whether its first replica is
    cards: Sequence[str]  # the identity of each replica's card; empty unless each has a whole one
    is_cut_off: bool = False  # from the cards of the other workers on its machine


def agree(reduce: str, layout: Layout, exchange: Callable[[bytes], list[bytes]]) -> tuple[str, str]:
    """This worker's device for collectives, and `ring` or `nccl`."""
    first = layout.towers[0]
    whole = [cards.identity(tower) for tower in layout.devices] if layout.whole_gpus else []
    own = Offer(reduce, device_names.kind(first) == "GPU", whole, slurm.hides_cards())
    offers = [Offer(*json.loads(message)) for message in exchange(json.dumps(own).encode())]
    return first if all(offer.on_gpu for offer in offers) else device_names.HOST, algorithm(offers)


def algorithm(offers: Sequence[Offer]) -> str:
    """It follows the chief's flag. Workers whose flags differ are refused later."""
    asked, obstacle = offers[0].reduce, _obstacle_to_nccl(offers)
    if asked == "nccl" and obstacle:
        raise UsageError(
            f"--reduce=nccl needs a GPU for each replica, and {obstacle}. Use --reduce=ring, or "
            "fewer workers on each machine."
        )
    if asked in ("auto", "ordered"):  # a fixed order only gathers, which either does exactly
        return "ring" if obstacle else "nccl"
    return asked


def _obstacle_to_nccl(offers: Sequence[Offer]) -> str | None:
    owners: dict[str, int] = {}
    for worker, offer in enumerate(offers):
        if not offer.cards:
            return f"those of worker {worker} do not have one each"
        if offer.is_cut_off:
            return slurm.HIDDEN_CARDS
        for card in offer.cards:
            if owners.setdefault(card, worker) != worker:
                return f"workers {owners[card]} and {worker} share a card"
    return None
