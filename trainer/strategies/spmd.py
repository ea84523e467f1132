"""One replica with the whole batch, whose step XLA's partitioner splits over a mesh of devices."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator

from trainer.base.errors import UsageError
from trainer.cluster.member import Member
from trainer.devices.layout import Layout
from trainer.strategies.strategy import Options
from trainer.strategies.towers import Towers


class Spmd(Towers):
    """To TensorFlow, all is on the host. The values are on the mesh, in the `store`."""

    def __init__(self, options: Options, layout: Layout) -> None:
        if not importlib.util.find_spec("jax"):
            raise UsageError(
                "--strategy=spmd runs the step with JAX, which is not installed. Run "
                "`pip install 'tf-towers[spmd]'`, or `tf-towers[spmd-gpu]` for cards."
            )
        super().__init__(options, layout)
        self.reduce, self._options, self._card = "XLA", options, layout.card
        self._member = options.cluster and Member(options.cluster, options.worker_timeout)
        if options.cluster:
            self.worker, self.workers = options.cluster.own, len(options.cluster.addresses)

    @property
    def replicas(self) -> int:
        return 1

    @property
    def first_replica(self) -> int:
        return 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        import jax

        from trainer.spmd import devices
        from trainer.spmd.requests import Requests
        from trainer.spmd.store import Store

        options, member = self._options, self._member
        if not (member and options.cluster):
            mesh = (
                devices.imagined(options.mesh, self._card)
                if self._card
                else devices.alone(options.mesh)
            )
            self.store = Store(mesh, Requests())
            yield
            return
        requests = Requests(member.exchange, self.worker)
        with member.taking_part(self.exchange, (jax.errors.JaxRuntimeError, ValueError)):
            mesh = devices.in_cluster(
                options.mesh,
                options.cluster,
                options.card_share,
                options.worker_timeout,
                member.exchange,
            )
            self.store = Store(mesh, requests)
            yield
        requests.is_over = True

    def all_devices(self) -> list[str]:
        assert self.store
        return self.store.mesh.names(in_cluster=self.workers > 1)

    def exchange(self, message: bytes) -> list[bytes]:
        assert self.store
        return self.store.requests.exchange(message)

    def watch(self, where: Callable[[], str]) -> None:
        if self._member:
            self._member.health.where = where
