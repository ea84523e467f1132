"""Starts this worker's TensorFlow server, through which all collectives and pings travel."""

import os

import tensorflow as tf

from trainer.base import console, internals
from trainer.base.errors import UsageError
from trainer.cluster import listening
from trainer.cluster.discovery import Cluster

_NO_PROXY = "no_grpc_proxy"
_started_early: list[Cluster] = []


def start_early(cluster: Cluster) -> None:
    """For data that starts TensorFlow's runtime. The `start` of its run then has nothing to do."""
    start(cluster)
    _started_early.append(cluster)


def start(cluster: Cluster) -> None:
    """Returns without waiting for the peers. The server lives as long as the process."""
    if cluster in _started_early:
        _started_early.remove(cluster)
        return
    if internals.runtime_started():
        raise UsageError(
            "A worker must join its cluster before TensorFlow runs any op. "
            "Use a new process for each run, and pass a tf.data pipeline as a function that "
            "makes it."
        )
    interface = listening.interface_of(cluster)
    is_local = bool(interface and interface.is_loopback)
    if interface and is_local:  # NCCL has ports of its own
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface.name)
    # gRPC would reach the peers through `https_proxy`. It reads `no_proxy` only without this.
    exempt = os.environ.get(_NO_PROXY, os.environ.get("no_proxy", ""))
    hosts = (address.rpartition(":")[0].strip("[]") for address in cluster.addresses)
    os.environ[_NO_PROXY] = ",".join(filter(None, [exempt, *hosts]))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(cluster.addresses)}),
        task_type="worker",
        task_id=cluster.own,
        num_accelerators={"GPU": 0},
        rpc_layer="grpc",
    )
    try:
        with internals.no_cluster_supervision():
            # Making this strategy is the only public way to enable collectives between processes.
            tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except tf.errors.OpError as error:
        raise UsageError(
            f"Worker {cluster.own} cannot listen on {cluster.addresses[cluster.own]}: "
            f"{error.message.rstrip('.')}. Choose a free port."
        ) from None
    port = int(cluster.addresses[cluster.own].rpartition(":")[2])
    if interface:
        listening.confine(port, interface)
    if not (is_local and cluster.own):
        console.say(f"cluster  worker {cluster.own}'s {listening.in_words(port, interface)}")
