"""The report's view of audit.json: a map of the devices and their traffic, and the findings."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from trainer.report.markup import render

_BOX = complex(140, 62)  # points and sizes are complex numbers: x + yj
_LABELLED_ARROWS = 8
_LISTED, _LISTED_FINDINGS, _LISTED_WEIGHTS = 8, 50, 20

Audit = Mapping[str, Any]


class _Arrow(NamedTuple):
    shaft: str  # an SVG path, as is `head`
    head: str
    width: float
    middle: complex  # where its label goes


class _Route(NamedTuple):
    ends: tuple[str, str]
    size: int
    unexpected: bool
    arrow: _Arrow


class _Map(NamedTuple):
    width: float
    view_box: str
    places: dict[str, complex]
    devices: dict[str, Any]  # the audit's entry for each, if it has one
    routes: list[_Route]
    labelled: bool


def section(audit: Audit, devices: Sequence[str]) -> Markup:
    """`devices` are the replicas', which are known even where there is no audit."""
    if "mesh" in audit:
        return render("mesh.html", mesh=audit["mesh"], listed=_LISTED_WEIGHTS)
    transfers = sorted(
        audit.get("transfers", []), key=lambda t: (t["expected"], -(t["bytes"] or 0))
    )
    return render(
        "placement.html",
        audit=audit,
        transfers=transfers,
        total=sum(transfer["bytes"] or 0 for transfer in transfers),
        map=_map(audit, devices),
        box=_BOX,
        listed=_LISTED,
    )


def findings(audit: Audit) -> Markup:
    if not audit or "mesh" in audit:  # for which none are looked for
        return Markup()
    return render(
        "findings.html",
        findings=audit.get("findings", []),
        moved=audit.get("moved", []),
        listed=_LISTED,
        listed_findings=_LISTED_FINDINGS,
    )


def _map(audit: Audit, replicas: Sequence[str]) -> _Map:
    """The devices stand in a ring, with an arrow for each route, as wide as its bytes."""
    devices = {device["name"]: device for device in audit.get("devices", [])}
    routes: dict[tuple[str, str], int] = collections.defaultdict(int)
    unexpected = set()
    for transfer in audit.get("transfers", []):
        route = transfer["source"], transfer["destination"]
        routes[route] += transfer["bytes"] or 0
        if not transfer["expected"]:
            unexpected.add(route)
    names = list(
        dict.fromkeys([*(devices or replicas), *(end for route in routes for end in route)])
    )
    radius = 0 if len(names) < 2 else max(132, 110 / math.sin(math.pi / len(names)))
    places = {
        name: -radius * complex(math.cos(angle), math.sin(angle))
        for name, angle in ((n, math.tau * i / len(names)) for i, n in enumerate(names))
    }
    most = max(routes.values(), default=0) or 1
    drawn = [
        _Route(
            ends, size, ends in unexpected, _arrow(places[ends[0]], places[ends[1]], size / most)
        )
        for ends, size in routes.items()
        if ends[0] != ends[1]
    ]
    width = 2 * radius + _BOX.real + 8
    height = 2 * max((abs(place.imag) for place in places.values()), default=0) + _BOX.imag + 50
    view_box = f"{-width / 2:.0f} {-height / 2:.0f} {width:.0f} {height:.0f}"
    return _Map(width, view_box, places, devices, drawn, len(routes) <= _LABELLED_ARROWS)


def _arrow(source: complex, destination: complex, share: float) -> _Arrow:
    """It bends to its left, so that the way back has room."""

    def spell(*points: complex) -> str:
        return " ".join(f"{point.real:.1f} {point.imag:.1f}" for point in points)

    def leaving(centre: complex) -> complex:
        way = bend - centre
        inside = max(abs(way.real) / (_BOX.real / 2 + 3), abs(way.imag) / (_BOX.imag / 2 + 3))
        return centre + way / inside

    along = (destination - source) / abs(destination - source)
    bend, width = (source + destination) / 2 - 32j * along, 1.2 + 4 * math.sqrt(share)
    start, tip = leaving(source), leaving(destination)
    heading = (tip - bend) / abs(tip - bend) * (5 + width)
    base = tip - 1.3 * heading
    middle = (start + 2 * bend + base) / 4
    if abs(along.imag) < 0.5:
        middle -= 13j * along  # beside a level arrow
    shaft = f"M{spell(start)}Q{spell(bend, base)}"
    head = f"M{spell(tip, base + 0.6j * heading, base - 0.6j * heading)}z"
    return _Arrow(shaft, head, width, middle)
