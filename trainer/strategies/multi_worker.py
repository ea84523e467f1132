"""Several processes, each with hand-placed towers of its own.

A worker sums its towers' gradients, and collectives sum the workers'.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from trainer import console
from trainer.cluster import discovery, link, server
from trainer.cluster.collectives import Collectives
from trainer.cluster.health import Health
from trainer.cluster.messages import Messages
from trainer.config.schema import Config
from trainer.devices.layout import Layout
from trainer.engine import scopes
from trainer.engine.gradients import Gradient
from trainer.strategies import reductions
from trainer.strategies.towers import Towers


class MultiWorker(Towers):
    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        cluster = discovery.find(config)
        self.worker, self.workers = cluster.own, len(cluster.addresses)
        server.start(cluster)
        self._layout, self._messages = layout, Messages(cluster)
        self._health = Health(cluster, config.worker_timeout, lambda: self._messages.marks)
        console.muted = self.worker > 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._health.wait_for_peers()
        try:
            with self._health.watching():
                device, self.reduce = link.agree(self.config.reduce, self._layout, self.exchange)
                self._collectives = Collectives(self.workers, device, self.reduce)
                self._health.step_marks = self._collectives.marks
                yield
                self.exchange(b"")  # nobody leaves while another still needs it
        finally:
            time.sleep(0.3)  # for the last reply to leave this process

    def all_devices(self) -> list[str]:
        lists = self.exchange(",".join(self.devices).encode())
        return [
            f"/job:worker/task:{worker}/device:{device}"
            for worker, devices in enumerate(lists)
            for device in devices.decode().split(",")
        ]

    def sum(
        self,
        parts: Sequence[Mapping[str, Gradient]],
        homes: Callable[[str], list[str]],
        gradients: bool = False,
    ) -> dict[str, list[Gradient]]:
        """The dense values of each type travel as one tensor."""
        across, own = self._collectives, super().sum(parts, homes)
        sparse = [key for key, (value,) in own.items() if isinstance(value, tf.IndexedSlices)]
        dense = {key: value for key, value in own.items() if key not in sparse}
        totals = reductions.packed(
            lambda terms, *_: [across.sum(terms[0])], dense, [across.device], math.inf
        )
        for key in sparse:
            with tf.name_scope(scopes.stored(key)):
                totals[key] = [across.gather_rows(own[key][0])]
        return totals

    def exchange(self, message: bytes) -> list[bytes]:
        return self._messages.exchange(message)

    def watch(self, where: Callable[[], str]) -> None:
        self._health.where = where
