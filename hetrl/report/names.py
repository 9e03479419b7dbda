"""Many nodes or GPUs in a few words."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

DASH = "\N{EN DASH}"
_FEWEST_IN_A_SERIES = 4
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})")


def node_ranges(names: Iterable[str]) -> list[str]:
    """As `a100-[0-7]`, or `a100-[0,3,…,21]` for every third."""
    stems: dict[str, list[int]] = {}
    others = []
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            stems.setdefault(match[1], []).append(int(match[2]))
        else:
            others.append(name)
    return others + [stem + part for stem, numbers in stems.items() for part in _series(sorted(numbers))]


def _series(numbers: Sequence[int]) -> Iterator[str]:
    """Pipelines that span nodes repeat every few nodes, so a series may skip."""
    start = 0
    while start < len(numbers):
        first, end = numbers[start], start + 1
        stride = numbers[end] - first if end < len(numbers) else 0
        while end < len(numbers) and numbers[end] - numbers[end - 1] == stride:
            end += 1
        if stride == 1:
            yield f"[{first}{DASH}{numbers[end - 1]}]"
        elif end - start >= _FEWEST_IN_A_SERIES:
            yield f"[{first},{first + stride},…,{numbers[end - 1]}]"
        else:
            yield str(first)
            end = start + 1
        start = end


def gpu_ranges(names: Iterable[str]) -> list[str]:
    """As `a100-0:3`, or `a100-[0-7]:0-3` for the same GPUs of several nodes."""
    by_node: dict[str, list[int]] = {}
    for name in names:
        node, _, index = name.rpartition(":")
        by_node.setdefault(node, []).append(int(index))
    alike: dict[str, list[str]] = {}
    for node, indexes in by_node.items():
        alike.setdefault(index_ranges(indexes), []).append(node)
    return [f"{nodes}:{indexes}" for indexes, members in alike.items() for nodes in node_ranges(members)]


def index_ranges(indexes: Iterable[int]) -> str:
    return ",".join(f"{first}{DASH}{last}" if last > first else str(first) for first, last in _runs(indexes))


def _runs(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    for _, members in groupby(enumerate(sorted(numbers)), lambda entry: entry[1] - entry[0]):
        run = [number for _, number in members]
        yield run[0], run[-1]
