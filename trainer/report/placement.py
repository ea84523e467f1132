"""The report's view of audit.json: a map of the devices and their traffic, and the findings."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.base import console
from trainer.report import curves
from trainer.report.markup import Html, join, table, tag

_BOX = complex(140, 62)  # points and sizes are complex numbers: x + yj
_LABELLED_ARROWS = 8
_LISTED, _LISTED_FINDINGS = 8, 50

Audit = Mapping[str, Any]


def section(audit: Audit, devices: Sequence[str]) -> Html:
    """`devices` are the replicas', which are known even where there is no audit."""
    transfers = sorted(
        audit.get("transfers", []), key=lambda t: (t["expected"], -(t["bytes"] or 0))
    )
    if not audit:
        words = tag("p.note", "This run has no audit.json, so its traffic is not known.")
    else:
        colours = {"expected traffic": "var(--accent)", "some is unexpected": "var(--transfer)"}
        total = sum(transfer["bytes"] or 0 for transfer in transfers)
        between = f"{console.size(total)} between devices" if transfers else "no tensor crosses"
        host = _size(audit.get("host_bytes_per_step"))
        words = join(
            [
                curves.legend(colours) if transfers else "",
                tag("p.note", f"Each step: {between}, and {host} from the host."),
            ]
        )
    cards = [tag("div.card", _map(audit, devices), words)]
    if transfers:
        rows = [
            (
                tag("span.route", f"{t['source']}\N{NO-BREAK SPACE}→ {t['destination']}"),
                tag("span.long", t["layer"] or t["tensor"].rpartition("/")[2], title=t["tensor"]),
                t["kind"] + ("" if t["expected"] else ", unexpected"),
                _size(t["bytes"]),
            )
            for t in transfers[:_LISTED]
        ]
        listed = table(["Route", "From", "Kind", "A step"], rows, numeric=1)
        cards.append(
            tag(
                "div.card",
                tag("h3", "Transfers: the unexpected, then the largest"),
                listed,
                _more(transfers),
            )
        )
    return join([tag("h2", "Devices and traffic", _predicted(audit)), tag("div.pair", *cards)])


def findings(audit: Audit) -> Html:
    if not audit:
        return Html()
    found, moved = audit.get("findings", []), audit.get("moved", [])
    items = [
        tag(
            "div.finding",
            tag("span.badge", finding["kind"].replace("_", " ")),
            tag("span.badge", "predicted") if finding.get("predicted") else "",
            tag("b", finding.get("layer") or ""),
            tag("p", finding["message"]),
            tag("p.note", "Remedy: ", finding["remedy"]),
        )
        for finding in found[:_LISTED_FINDINGS]
    ] or [tag("p", tag("span.badge.good", "none"), "The audit found no fault in the step.")]
    items.append(_more(found, _LISTED_FINDINGS))
    if moved:
        rows = [(op["op"], op["asked"], op["ran"], op["why"]) for op in moved[:_LISTED]]
        heading = tag("summary", f"{console.plural(len(moved), 'op')} ran elsewhere than asked")
        listed = table(["Op", "Asked", "Ran", "Why"], rows)
        items.append(tag("details", heading, listed, _more(moved)))
    return join([tag("h2", "Findings"), tag("div.card", *items)])


def _predicted(audit: Audit) -> str:
    return f" (predicted for {audit.get('target')})" if audit.get("predicted") else ""


def _size(count: float | None) -> str:
    return "an unknown size" if count is None else console.size(count)


def _more(items: Sequence[Any], shown: int = _LISTED) -> Html:
    left = len(items) - shown
    return tag("p.note", f"audit.json has {left:,} more.") if left > 0 else Html()


def _map(audit: Audit, replicas: Sequence[str]) -> Html:
    """The devices stand in a ring, with an arrow for each route, as wide as its bytes."""
    details = {
        device["name"]: [
            console.plural(device["ops"], "op"),
            f"{_size(device['variable_bytes'])} of variables",
        ]
        for device in audit.get("devices", [])
    } or {device: [] for device in replicas}
    routes: dict[tuple[str, str], int] = collections.defaultdict(int)
    unexpected = set()
    for transfer in audit.get("transfers", []):
        route = transfer["source"], transfer["destination"]
        routes[route] += transfer["bytes"] or 0
        if not transfer["expected"]:
            unexpected.add(route)
    names = list(dict.fromkeys([*details, *(end for route in routes for end in route)]))
    radius = 0 if len(names) < 2 else max(132, 110 / math.sin(math.pi / len(names)))
    places = {
        name: -radius * complex(math.cos(angle), math.sin(angle))
        for name, angle in ((n, math.tau * i / len(names)) for i, n in enumerate(names))
    }
    most, labelled = max(routes.values(), default=0) or 1, len(routes) <= _LABELLED_ARROWS
    drawn = [
        tag(
            "g.unexpected" if route in unexpected else "g",
            tag("title", f"{' → '.join(route)}: {console.size(size)} a step"),
            _arrow(places[route[0]], places[route[1]], size / most, console.size(size) * labelled),
        )
        for route, size in routes.items()
        if route[0] != route[1]
    ]
    drawn += [_box(name, details.get(name, []), place) for name, place in places.items()]
    width = 2 * radius + _BOX.real + 8
    height = 2 * max((abs(place.imag) for place in places.values()), default=0) + _BOX.imag + 50
    return tag(
        "svg.map",
        *drawn,
        viewBox=f"{-width / 2:.0f} {-height / 2:.0f} {width:.0f} {height:.0f}",
        style=f"max-width:{width * 1.25:.0f}px",
        role="img",
        aria_label="The devices and the traffic between them",
    )


def _box(name: str, lines: Sequence[str], place: complex) -> Html:
    corner, top = place - _BOX / 2, place.imag + 5 - 7.5 * len(lines)
    texts = (
        tag(
            "text.detail" if row else "text.name",
            text,
            x=round(place.real),
            y=round(top + 15 * row),
        )
        for row, text in enumerate([name, *lines])
    )
    size = {"width": _BOX.real, "height": _BOX.imag}
    return tag("g", tag("rect", x=round(corner.real), y=round(corner.imag), rx=9, **size), *texts)


def _arrow(source: complex, destination: complex, share: float, label: str) -> Html:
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
    middle = (start + 2 * bend + base) / 4 - 13j * along * (
        abs(along.imag) < 0.5
    )  # beside a level one
    return join(
        [
            tag(
                "path.arrow", d=f"M{spell(start)}Q{spell(bend, base)}", stroke_width=f"{width:.1f}"
            ),
            tag("path.head", d=f"M{spell(tip, base + 0.6j * heading, base - 0.6j * heading)}z"),
            tag("text.bytes", label, x=round(middle.real), y=round(middle.imag + 4)),
        ]
    )
