"""This process as one worker of a cluster: its server, its messages and its watch on the peers."""

import contextlib
import time
from collections.abc import Callable, Iterator

from trainer.base import console
from trainer.cluster import server
from trainer.cluster.discovery import Cluster
from trainer.cluster.health import Health
from trainer.cluster.messages import Messages


class Member:
    def __init__(self, cluster: Cluster, timeout: float) -> None:
        server.start(cluster)
        messages = Messages(cluster)
        self.exchange = messages.exchange
        self.health = Health(cluster, timeout, lambda: messages.marks)
        console.muted = cluster.own > 0

    @contextlib.contextmanager
    def taking_part(
        self, exchange: Callable[[bytes], list[bytes]], broken: tuple[type[Exception], ...] = ()
    ) -> Iterator[None]:
        """It ends with an `exchange`. `broken` is what another runtime raises on losing a peer."""
        self.health.wait_for_peers()
        try:
            with self.health.watching(broken):
                yield
                exchange(b"")  # nobody leaves while another still needs it
        finally:
            time.sleep(0.3)  # for the last reply to leave this process
