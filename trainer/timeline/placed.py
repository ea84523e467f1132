"""What the placed graphs know and a profile does not: each op's device, and what is sent."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trainer.base import device_names

SENDS, RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")
CALLS = ("PartitionedCall", "StatefulPartitionedCall", "XlaLaunch", "_XlaRun")


class Edge(NamedTuple):
    source: str
    destination: str
    tensor: str  # the op that made it
    receiver: str | None


class Placed:
    def __init__(self, functions: Iterable[Any], home: str) -> None:
        """`functions` are the loop's placed graphs, and `home` is the device it is called on."""
        self.home = home
        # A name with no scope is that of an eager op, which the input's thread may also run.
        nodes = {
            node.name: node
            for function in functions
            for graph in function.partition_graphs
            for node in graph.node
            if "/" in node.name and _device(node.device)
        }
        self.devices = {name: _device(node.device) for name, node in nodes.items()}
        self.calls = [name for name, node in nodes.items() if node.op in CALLS]
        receivers = {n.attr["tensor_name"].s: n.name for n in nodes.values() if n.op in RECEIVES}
        self.edges = {
            name: Edge(
                self.devices[name],
                _device(node.attr["recv_device"].s.decode()),
                tensor,
                receivers.get(node.attr["tensor_name"].s),
            )
            for name, node in nodes.items()
            if node.op in SENDS and (tensor := _sent(node, nodes))
        }


def _device(full_name: str) -> str:
    try:
        return device_names.short(full_name)
    except ValueError:  # a graph that XLA made on its way to a program
        return ""


def _sent(send: Any, nodes: Mapping[str, Any]) -> str:
    """The op whose output is sent; empty for the signals that keep devices in step."""
    name = send.input[0].partition(":")[0]
    while name.startswith("Func/") and name in nodes and nodes[name].op == "Identity":
        name = nodes[name].input[0].partition(":")[0]  # an inlined function's argument or result
    is_signal = "/ctrl/" in name or (name in nodes and nodes[name].op == "LoopCond")
    return "" if is_signal else name
