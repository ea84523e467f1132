"""Fills the Jinja templates in templates/. They escape every value that is not `Markup`."""

import base64
import functools
import hashlib
import math
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from trainer.base import console
from trainer.timeline.words import milliseconds

if TYPE_CHECKING:
    import jinja2


def render(template: str, /, **values: Any) -> Markup:
    """A part of a page, which another template takes as it is."""
    return Markup(_environment().get_template(template).render(values))


def document(title: str, sections: Sequence[Markup], scripts: Sequence[str]) -> str:
    """A whole page, whose policy lets it run these scripts of ours and load nothing."""
    folder = resources.files(__package__)
    code = "\n".join((folder / name).read_text("utf-8") for name in scripts)
    page = render(
        "document.html",
        title=title,
        sections=sections,
        style=Markup((folder / "page.css").read_text("utf-8")),
        script=Markup(code),
        script_digest=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )
    return page.encode(errors="replace").decode() + "\n"  # a path need not be valid Unicode


def number(value: float) -> str:
    """Four significant digits, or all of a large whole part."""
    if math.isfinite(value) and 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def _size(count: float | None) -> str:
    return "an unknown size" if count is None else console.size(count)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "spell": format,  # {{ share | spell(".0%") }}
        "number": number,
        "milliseconds": milliseconds,
        "size": _size,
        "plural": console.plural,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return environment
