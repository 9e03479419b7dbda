"""Many nodes or GPUs in a few words."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

DASH = "\N{EN DASH}"
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})")


def node_ranges(names: Iterable[str]) -> list[str]:
    """As `a100-0 to a100-7`."""
    stems: dict[str, list[int]] = {}
    others = []
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            stems.setdefault(match[1], []).append(int(match[2]))
        else:
            others.append(name)
    return others + [
        f"{stem}{first}" + (f" to {stem}{last}" if last > first else "")
        for stem, numbers in stems.items()
        for first, last in _runs(numbers)
    ]


def gpu_ranges(names: Iterable[str]) -> list[str]:
    """As `a100-0:3`, or `a100-0 to a100-7: 0-3` for the same GPUs of several nodes."""
    by_node: dict[str, list[int]] = {}
    for name in names:
        node, _, index = name.rpartition(":")
        by_node.setdefault(node, []).append(int(index))
    alike: dict[str, list[str]] = {}
    for node, indexes in by_node.items():
        alike.setdefault(index_ranges(indexes), []).append(node)
    return [
        f"{nodes}:{indexes}" if nodes in by_node else f"({nodes}):{indexes}"
        for indexes, members in alike.items()
        for nodes in node_ranges(members)
    ]


def index_ranges(indexes: Iterable[int]) -> str:
    return ",".join(f"{first}{DASH}{last}" if last > first else str(first) for first, last in _runs(indexes))


def _runs(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    for _, members in groupby(enumerate(sorted(numbers)), lambda entry: entry[1] - entry[0]):
        run = [number for _, number in members]
        yield run[0], run[-1]
