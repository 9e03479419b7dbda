"""A node's GPUs, from all the files that count or name them."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeVar

from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import ONE_AT_A_TIME, Card, Finding, tally
from hetrl.profiler.importers.formats.smi_csv import GpuList
from hetrl.profiler.importers.gpu_lists import merge_lists
from hetrl.profiler.importers.identification import Identifier
from hetrl.profiler.importers.memory import sized_types
from hetrl.spec.wording import counted

_T = TypeVar("_T")


@dataclass(frozen=True)
class Sighting:
    source: Finding
    cards: list[Card]


@dataclass
class Sightings:
    """Of one node."""

    lists: list[GpuList] = field(default_factory=list)
    ray: list[Sighting] = field(default_factory=list)
    wirings: list[Sighting] = field(default_factory=list)  # which count its GPUs, and name none
    tests: list[Sighting] = field(default_factory=list)  # which may have used only some
    is_guess: bool = False  # its lists name no node, and the cluster has no other

    @property
    def cards(self) -> list[Card]:
        others = (*self.ray, *self.wirings, *self.tests)
        return [card for found in self.lists for card in found.cards] + [c for s in others for c in s.cards]


def take_inventory(draft: Draft, identifier: Identifier, node: str, seen: Sightings) -> None:
    if seen.lists or seen.ray or not draft.gpu_names(node):
        if seen.lists:
            draft.notes.forget(node, "gpu")
        best = _best(draft, node, seen)
        names = _identified(draft, identifier, node, best)
        _note_change(draft, node, best, names, seen.is_guess)
        _set_gpus(draft, node, sized_types(draft, node, best.cards, names))
    _check_agreement(draft, identifier, node, seen)


def _best(draft: Draft, node: str, seen: Sightings) -> Sighting:
    """Without nvidia-smi's list, Ray and the topology count the GPUs best, and nccl-tests names them best."""
    if seen.lists:
        return Sighting(seen.lists[0], merge_lists(draft, node, seen.lists))
    tests = sorted(seen.tests, key=lambda test: -len(test.cards))
    counter = (*seen.ray, *seen.wirings, *tests)[0]
    if counter in tests:
        draft.notes.assume(
            node, "gpu", f"it has only the {counted(len(counter.cards), 'GPU')} that nccl-tests used"
        )
    for test in tests:
        if (cards := _stretched(test.cards, len(counter.cards))) and draft.find_gpu(cards[0].name):
            return Sighting(test.source, cards)
    return counter


def _stretched(items: list[_T], count: int) -> list[_T]:
    """One for each of `count` GPUs, or none if it is unknown which goes where."""
    return items if len(items) == count else items[:1] * count if len(set(items)) == 1 else []


def _identified(draft: Draft, identifier: Identifier, node: str, best: Sighting) -> list[str]:
    pairs = list(zip_longest(best.cards, _stretched(draft.gpu_names(node), len(best.cards))))
    names = {(card, old): identifier.identify(card, old, best.source) for card, old in dict.fromkeys(pairs)}
    return [names[pair] for pair in pairs]


def _note_change(draft: Draft, node: str, best: Sighting, names: list[str], is_guess: bool) -> None:
    if (current := draft.gpu_names(node)) and names != current:
        if is_guess:
            problem = f"The spec has {tally(current)} on {node}"
            raise best.source.refusal(
                f"{problem}; give --node {node} to replace them, or a new name to add a node"
            )
        change = f"was {tally(current)}, and is now {tally(names) or 'none'}"
        draft.notes.warn(node, "gpu", f"{change}; check the node's other figures")


def _set_gpus(draft: Draft, node: str, names: list[str]) -> None:
    if names != draft.gpu_names(node):
        draft.set_node(node, "gpu", names if len(set(names)) > 1 else next(iter(names), None))
    draft.set_node(node, "gpus", len(names))


def _check_agreement(draft: Draft, identifier: Identifier, node: str, seen: Sightings) -> None:
    names = draft.gpu_names(node)
    mismatch = f"But {node} has {tally(names) or 'no GPU'}; if these are two machines, {ONE_AT_A_TIME}"
    for wiring in seen.wirings:
        if len(wiring.cards) != len(names):
            raise wiring.source.refusal(mismatch)
    for test in seen.tests:
        used = filter(None, map(draft.find_gpu, {card.name for card in test.cards}))
        strangers = [gpu for gpu in used if not any(identifier.is_same(gpu.name, name) for name in {*names})]
        if strangers or len(test.cards) > len(names):
            raise test.source.refusal(mismatch)
    for listed in seen.ray:
        if len(listed.cards) != len(names):
            problem = f"Ray has {len(listed.cards)} of its {counted(len(names), 'GPU')}"
            draft.notes.warn(node, "gpu", f"{problem}, and `hetrl apply` can use no others")
