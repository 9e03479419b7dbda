"""Fills the templates. Whatever is put into one comes out as text."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hetrl.report.text import TIMES, figure, printable, seconds
from hetrl.spec.wording import counted


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"figure": figure, "seconds": seconds, "counted": counted, "extent": _extent}
    environment.filters |= {"percent": _percent, "grouped": "{:,}".format, "with_code": _with_code}
    environment.globals["TIMES"] = TIMES
    return environment


def _visible(value: object) -> object:
    """Escaping would leave the controls that reorder or hide the text round a name."""
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value)) if plain and not str(value).isprintable() else value


def _with_code(sentence: str) -> Markup:
    """What a terminal shows between backticks."""
    parts = enumerate(re.split("`([^`]+)`", printable(sentence)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if place % 2 else part for place, part in parts
    )


def _extent(share: float) -> str:
    """In CSS, of a track that nothing may leave."""
    return f"{min(max(share, 0), 1):.2%}"


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:,.{1 if 0 < share < 0.0995 else 0}%}"
