"""Keeps a worker's port to one network interface, as whoever reaches it can run code.

TensorFlow's server listens on all of them, whatever its address. So its socket is found once it is
open, and tied to the interface.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from trainer.base.errors import UsageError
from trainer.cluster.discovery import Cluster

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_EVERYWHERE = "Behind a firewall of your own, --listen=all uses every interface."


class Interface(NamedTuple):
    name: str
    addresses: tuple[Address, ...]

    @property
    def is_loopback(self) -> bool:
        return any(address.is_loopback for address in self.addresses)


def interface_of(cluster: Cluster) -> Interface | None:
    """The one to listen on, or None for all. It refuses before any port is open."""
    if cluster.listen == "all":
        return None
    own, where = _own_address(cluster), f"Worker {cluster.own} ({cluster.addresses[cluster.own]})"
    interface = own and _holder(own)
    if not interface:
        raise UsageError(
            f"{where} finds no network interface with its address. Check its index, and name it by "
            f"an IP address of this machine. {_EVERYWHERE}"
        )
    public = [address for address in interface.addresses if address.is_global]
    if public and not interface.is_loopback and cluster.listen != "public":
        raise UsageError(
            f"{where} would listen on {interface.name}, which has the public address {public[0]}, "
            "and whoever reaches the port can run code as you. Name the workers by addresses of a "
            "private network or, if a firewall guards the port, give --listen=public."
        )
    try:
        with socket.socket() as trial:
            _tie(trial, interface)
    except (OSError, AttributeError):
        raise UsageError(
            f"{where} cannot keep its port to {interface.name}, which takes Linux 5.7 or later. "
            f"Whoever reaches the port can run code as you. {_EVERYWHERE}"
        ) from None
    return interface


def confine(port: int, interface: Interface) -> None:
    """Ties this process's server to the interface, and cuts off whoever came in by another."""
    tied = 0
    for listener, _ in _sockets_on(port, listening=True):
        _tie(listener, interface)
        tied += 1
    if not tied:
        raise UsageError(f"The socket of port {port} cannot be found in /proc. {_EVERYWHERE}")
    for connection, local in _sockets_on(port, listening=False):
        if not (local.is_loopback or local in interface.addresses):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def new_ports_confined(cluster: Cluster) -> Iterator[str]:
    """For a library that opens ports of its own inside. Gives the address that it is to use."""

    def open_ports() -> set[int]:
        own = psutil.Process().net_connections("tcp")
        return {each.laddr.port for each in own if each.laddr and each.status == "LISTEN"}

    interface, before = interface_of(cluster), open_ports()
    yield str(_own_address(cluster) or socket.gethostname())
    for port in open_ports() - before:
        if interface:
            confine(port, interface)


def server_at(host: str, port: int, listen: str) -> socket.socket:
    """A listening socket under the same rules as a worker's port."""
    alone = Cluster((f"{host}:{port}",), 0, listen)
    interface, address = interface_of(alone), _own_address(alone)
    family = socket.AF_INET6 if address and address.version == 6 else socket.AF_INET
    server = socket.socket(family)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if interface:
        _tie(server, interface)
    server.bind((str(address or host), port))
    server.listen(socket.SOMAXCONN)
    return server


def free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        return server.getsockname()[1]


def in_words(port: int, interface: Interface | None) -> str:
    """Who can reach the port."""
    if interface and interface.is_loopback:
        return f"port {port} is on loopback, so only this machine's users can reach it"
    where = f"{interface.name} ({interface.addresses[0]})" if interface else "every interface"
    return f"port {port} is on {where}; whoever can connect to it there can run code as you"


def _own_address(cluster: Cluster) -> Address | None:
    """A worker's name may resolve to loopback on its own machine, or to a proxy in front of it.

    Its peers then come in by the way on which it reaches them.
    """
    own = _resolved(cluster.addresses[cluster.own])
    if own and not own.is_loopback and _holder(own):
        return own
    others = (each for number, each in enumerate(cluster.addresses) if number != cluster.own)
    for peer in map(_resolved, others):
        if peer is None or not peer.is_loopback:
            return peer and _source_for(peer)
    return own


def _resolved(address: str) -> Address | None:
    """IPv4 comes first."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(address.rpartition(":")[0].strip("[]"), None)
        return min((_parsed(str(each[4][0])) for each in found), key=lambda ip: ip.version)
    return None


def _source_for(peer: Address) -> Address | None:
    """Connecting a datagram socket only looks up the route, and sends nothing."""
    family = socket.AF_INET if peer.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(peer), 1))
        return _parsed(probe.getsockname()[0])
    return None


def _holder(address: Address) -> Interface | None:
    by_device: dict[str, list[Address]] = {}
    for label, entries in psutil.net_if_addrs().items():
        own = [each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]
        by_device.setdefault(label.partition(":")[0], []).extend(map(_parsed, own))
    for name, addresses in by_device.items():
        interface = Interface(name, tuple(sorted(addresses, key=lambda each: each != address)))
        if address in addresses or (address.is_loopback and interface.is_loopback):
            return interface
    return None


def _parsed(text: str) -> Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _sockets_on(port: int, listening: bool) -> Iterator[tuple[socket.socket, Address]]:
    """This process's, each with its local address."""
    for each in psutil.Process().net_connections("tcp"):
        if each.laddr and each.laddr.port == port and (each.status == "LISTEN") == listening:
            with socket.socket(fileno=os.dup(each.fd)) as copy:
                yield copy, _parsed(each.laddr.ip)


def _tie(own: socket.socket, interface: Interface) -> None:
    own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.name.encode())
