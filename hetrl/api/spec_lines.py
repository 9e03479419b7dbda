"""Finds the line of a spec's text that an error's field refers to."""

import re

import yaml

from hetrl.errors import InputError
from hetrl.spec.document import parse_document
from hetrl.spec.limits import SPEC_SIZE
from hetrl.spec.wording import field_path

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LINE = re.compile(r"line (\d{1,9})")
# What a spec's reader tolerates and libyaml does not: a fence, JSON's tabs, a web page's spaces.
_TOLERATED = re.compile(r"^```\w*|[\t\xa0]", re.MULTILINE)


def line_of(text: bytes, field: str) -> int | None:
    """Lines count from 1. For a missing key, return the line of its nearest parent."""
    if stated := _LINE.fullmatch(field):
        return int(stated[1])
    try:
        parse_document(text, "", limit=SPEC_SIZE)  # libyaml has no limits of its own
        node = yaml.compose(_TOLERATED.sub(" ", text.decode(errors="replace")), _Loader)
    except (InputError, yaml.YAMLError):
        return None
    line = None
    while child := _child(node, field):
        step, place, node = child
        line, field = place.start_mark.line + 1, field.removeprefix(step).removeprefix(".")
    return line


def _child(node: yaml.Node | None, field: str) -> tuple[str, yaml.Node, yaml.Node] | None:
    """The first step of `field`, where it is written, and its value. A key may hold dots itself."""
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(field_path(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(field_path(index), entry, entry) for index, entry in enumerate(node.value)]
    leading = (child for child in children if f"{field}.".startswith((f"{child[0]}.", f"{child[0]}[")))
    return max(leading, key=lambda child: len(child[0]), default=None)
