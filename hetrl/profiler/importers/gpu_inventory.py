"""A node's GPUs and their memory, merged from all the files that count or name them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeVar

from hetrl.catalog.gpus import all_gpus
from hetrl.profiler.importers.cluster_builder import ClusterBuilder
from hetrl.profiler.importers.formats.gpu_list import GpuList
from hetrl.profiler.importers.gpu_identifier import GpuIdentifier, has_memory
from hetrl.profiler.importers.tool_output import ONE_AT_A_TIME, QUERY, GpuInfo, ToolResult, some, tally
from hetrl.spec.wording import counted

_T = TypeVar("_T")

_SAME_MEMORY = 0.02  # driver versions reserve more or less of a card


@dataclass(frozen=True)
class GpuReport:
    source: ToolResult
    cards: list[GpuInfo]


@dataclass
class NodeReports:
    """Every report of one node's GPUs."""

    lists: list[GpuList] = field(default_factory=list)
    schedulers: list[GpuReport] = field(default_factory=list)  # Ray, Slurm or Kubernetes
    topologies: list[GpuReport] = field(default_factory=list)  # which count its GPUs, and name none
    tests: list[GpuReport] = field(default_factory=list)  # which may have used only some
    is_guess: bool = False  # its lists name no node, and the cluster has no other

    @property
    def cards(self) -> list[GpuInfo]:
        others = (*self.schedulers, *self.topologies, *self.tests)
        return [card for found in self.lists for card in found.cards] + [c for s in others for c in s.cards]


def take_inventory(builder: ClusterBuilder, identifier: GpuIdentifier, node: str, seen: NodeReports) -> None:
    if seen.lists or seen.schedulers or not builder.gpu_names(node):
        if seen.lists:
            builder.notes.forget(node, "gpu")
        best = _best(builder, node, seen)
        names = _identified(builder, identifier, node, best)
        _note_change(builder, node, best, names, seen.is_guess)
        _set_gpus(builder, node, sized_types(builder, node, best.cards, names))
    _check_agreement(builder, identifier, node, seen)


def _best(builder: ClusterBuilder, node: str, seen: NodeReports) -> GpuReport:
    """The most reliable: the driver's, or else a scheduler's or the topology's count with NCCL's names."""
    if seen.lists:
        return GpuReport(seen.lists[0], merge_lists(builder, node, seen.lists))
    tests = sorted(seen.tests, key=lambda test: -len(test.cards))
    counter = (*seen.schedulers, *seen.topologies, *tests)[0]
    if counter in tests:
        builder.notes.assume(
            node, "gpu", f"it has only the {counted(len(counter.cards), 'GPU')} that nccl-tests used"
        )
    for test in tests:
        if (cards := _stretched(test.cards, len(counter.cards))) and builder.find_gpu(cards[0].name):
            return GpuReport(test.source, cards)
    return counter


def _stretched(items: list[_T], count: int) -> list[_T]:
    """Extend `items` to `count` GPUs. Empty if it is unknown which goes where."""
    return items if len(items) == count else items[:1] * count if len(set(items)) == 1 else []


def _identified(builder: ClusterBuilder, identifier: GpuIdentifier, node: str, best: GpuReport) -> list[str]:
    pairs = list(zip_longest(best.cards, _stretched(builder.gpu_names(node), len(best.cards))))
    names = {(card, old): identifier.identify(card, old, best.source) for card, old in dict.fromkeys(pairs)}
    return [names[pair] for pair in pairs]


def _note_change(
    builder: ClusterBuilder, node: str, best: GpuReport, names: list[str], is_guess: bool
) -> None:
    if (current := builder.gpu_names(node)) and names != current:
        if is_guess:
            problem = f"The spec has {tally(current)} on {node}"
            raise best.source.refusal(
                f"{problem}; give --node {node} to replace them, or a new name to add a node"
            )
        change = f"was {tally(current)}, and is now {tally(names) or 'none'}"
        builder.notes.warn(node, "gpu", f"{change}; check the node's other figures")


def _set_gpus(builder: ClusterBuilder, node: str, names: list[str]) -> None:
    if names != builder.gpu_names(node):
        builder.set_node(node, "gpu", names if len(set(names)) > 1 else next(iter(names), None))
    builder.set_node(node, "gpus", len(names))


def _check_agreement(
    builder: ClusterBuilder, identifier: GpuIdentifier, node: str, seen: NodeReports
) -> None:
    names = builder.gpu_names(node)
    mismatch = f"But {node} has {tally(names) or 'no GPU'}; if these are two machines, {ONE_AT_A_TIME}"
    for topology in seen.topologies:
        if len(topology.cards) != len(names):
            raise topology.source.refusal(mismatch)
    for test in seen.tests:
        used = filter(None, map(builder.find_gpu, {card.name for card in test.cards}))
        unknown_gpus = [
            gpu for gpu in used if not any(identifier.is_same(gpu.name, name) for name in {*names})
        ]
        if unknown_gpus or len(test.cards) > len(names):
            raise test.source.refusal(mismatch)
    for listed in seen.schedulers:
        if len(listed.cards) != len(names):
            scheduler = listed.source.tool.removesuffix("'s summary")
            problem = f"{scheduler} has {len(listed.cards)} of its {counted(len(names), 'GPU')}"
            builder.notes.warn(node, "gpu", f"{problem}, and `hetrl apply` can use no others")


def merge_lists(builder: ClusterBuilder, node: str, lists: Sequence[GpuList]) -> list[GpuInfo]:
    first, cards = lists[0], lists[0].cards
    for other in lists[1:]:
        if len(other.rows) != len(cards) or any(map(_differ, cards, other.cards)):
            raise other.refusal(f"Those are not the GPUs that {first.path} lists first; {ONE_AT_A_TIME}")
        cards = list(map(_filled, cards, other.cards))
    if len(lists) > 1:
        problem = f"{len(lists)} lists of like GPUs are taken as one machine's"
        builder.notes.warn(node, "gpu", f"{problem}; if they are of several, {ONE_AT_A_TIME}")
    if first.indexes != [str(index) for index in range(len(cards))]:
        problem = f"{first.tool} listed only GPUs {some(first.indexes)}"
        builder.notes.warn(node, "gpu", f"{problem}, which the spec numbers from 0")
    for found in lists:
        if len(found.unnumbered_times) > 1:
            problem = "each row of a CSV with timestamps and no index is taken as a GPU"
            builder.notes.warn(node, "gpu", f"{problem}; if nvidia-smi looped, give the output of {QUERY}")
        if not found.has_header:
            _check_guesses(builder, node, found)
    return cards


def _differ(one: GpuInfo, other: GpuInfo) -> bool:
    first, second = sorted((one, other), key=lambda card: len(card.name))
    is_alike = second.name.startswith(first.name) if first.is_partial else first.name in ("", second.name)
    return not is_alike or bool(one.uuid and other.uuid and one.uuid != other.uuid)


def _filled(card: GpuInfo, other: GpuInfo) -> GpuInfo:
    named = max(card, other, key=lambda own: len(own.name))
    given = {key: value for key, value in card._asdict().items() if value}
    return other._replace(**given)._replace(name=named.name, is_partial=named.is_partial)


def _check_guesses(builder: ClusterBuilder, node: str, found: GpuList) -> None:
    for card in found.cards:
        if card.memory_mib:
            gpu = builder.find_gpu(card.name)
            if gpu and not has_memory(gpu, card.memory_mib):
                problem = f"With no header, {card.memory_mib:g} may not be the total memory of {gpu.name}"
                raise found.refusal(
                    f"{problem}, which has {gpu.memory_gib:g} GiB; give the output of {QUERY}"
                )
            builder.notes.assume(
                node, "gpu", "the CSV has no header, so its largest amount is taken as memory.total"
            )
    if any("Enabled" in row.values() for row in found.rows):
        problem = "a column with no header says Enabled"
        builder.notes.warn(
            node, "gpu", f"{problem}; if that is the MIG mode, the GPU is not one usable device"
        )


def sized_types(
    builder: ClusterBuilder, node: str, cards: Sequence[GpuInfo], names: Sequence[str]
) -> list[str]:
    """Adjust the GPU types in `names` to the memory that the driver reports for each card."""
    if not any(card.memory_mib for card in cards):
        return list(names)
    elsewhere = {name for other in builder.machines_besides(node) for name in builder.gpu_names(other)}
    taken, sized = {builder.gpu(name).name for name in elsewhere}, []
    for card, name in zip(cards, names, strict=True):
        own = builder.gpu(name).name
        sized.append(_with_memory(builder, name, card.memory_mib, own in taken) if card.memory_mib else name)
        taken.add(own)
    return sized


def _with_memory(builder: ClusterBuilder, name: str, memory_mib: float, is_shared: bool) -> str:
    """The type with that memory: itself, or a copy if it has another amount elsewhere in the cluster."""
    gpu, entry, memory_gib = builder.gpu(name), builder.gpu_type(name), round(memory_mib / 1024, 3)
    if is_shared and not math.isclose(gpu.memory_gib, memory_gib, rel_tol=_SAME_MEMORY):
        name = f"{gpu.name} with {memory_mib:g} MiB"
        if not entry.like and any(card.name == gpu.name for card in all_gpus()):
            entry = entry.model_copy(update={"like": gpu.name})
    elif is_shared and "memory_gib" in gpu.measured:
        memory_gib = min(memory_gib, gpu.memory_gib)
    measured = tuple(dict.fromkeys((*(entry.measured or ()), "memory_gib")))
    builder.define(name, entry.model_copy(update={"memory_gib": memory_gib, "measured": measured}))
    return name
