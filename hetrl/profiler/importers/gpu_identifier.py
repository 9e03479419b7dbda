"""Resolves a GPU as a file describes it to a GPU type of the spec."""

import math
import re
from collections.abc import Sequence

from hetrl.catalog.gpu_names import parse_spelling
from hetrl.catalog.gpus import Gpu, all_gpus
from hetrl.profiler.importers.cluster_builder import ClusterBuilder
from hetrl.profiler.importers.tool_output import AMD_QUERY, QUERY, GpuInfo, ToolResult
from hetrl.spec.gpu_types import GpuType
from hetrl.spec.wording import either, show, within

_UNINFORMATIVE_NAMES = ("", "g", "graphicsdevice")  # older Ray makes G and RTX of GeForce and RTX cards
_BEFORE_BF16 = re.compile(r"GTX|TITAN|Quadro|Tesla|RTX 20\d\d\b|\b[KMPTV]\d", re.IGNORECASE)
_AMD = re.compile(r"AMD|Instinct|Radeon|\bMI\d", re.IGNORECASE)
_ANSWER = "give --gpu with a catalog name, or a key of gpu_types in the spec that --into names"


class GpuIdentifier:
    def __init__(self, builder: ClusterBuilder, offered: Sequence[str], cards: Sequence[GpuInfo]) -> None:
        """`offered` are the --gpu names.

        Each goes to the cards of its family, or to the next unknown card.
        """
        self._builder = builder
        with within("--gpu"):
            self.offered = [builder.gpu(name).name for name in offered]
        families = {_family(card.name) for card in cards}
        self._answers = {self._family_of(name): name for name in self.offered}
        self._spare = [name for name in self.offered if self._family_of(name) not in families]

    def identify(self, card: GpuInfo, current: str | None, source: ToolResult) -> str:
        """Name the card's type. `current`, the spec's type for it, is kept unless the card contradicts it."""
        gpu = self._builder.find_gpu(card.name)
        if gpu and not card.hidden_memory:
            preferred = filter(None, (*self.offered, current))
            return next((name for name in preferred if self.is_same(name, gpu.name)), gpu.name)
        if answer := self._answer(card):
            return answer
        for name in filter(None, (current, gpu.name if gpu else None)):
            if self._may_be(card, name):
                return name
        if card.name and card.memory_mib:
            if match := _only_match(card, card.memory_mib):
                return match
            if not card.is_partial:
                return self._placeholder_type(card, card.memory_mib)
        raise source.refusal(_what_is_missing(card))

    def is_same(self, one: str, other: str) -> bool:
        return self._catalog_name(one) == self._catalog_name(other)

    def _catalog_name(self, name: str) -> str:
        """The catalog's name for a type, or for the card that it is `like`."""
        return self._builder.gpu(self._builder.gpu_type(name).like or name).name

    def _family_of(self, name: str) -> str:
        return _family(self._catalog_name(name))

    def _answer(self, card: GpuInfo) -> str | None:
        family = _family(card.name)
        if family not in self._answers and self._spare and (card.hidden_memory or not _same_family(card)):
            self._answers[family] = self._spare.pop(0)
        return self._answers.get(family)

    def _may_be(self, card: GpuInfo, name: str) -> bool:
        if card.hidden_memory and not self._builder.gpu_type(name).memory_gib:
            return False
        if _family(card.name) in (self._family_of(name), *_UNINFORMATIVE_NAMES):
            return True
        is_users_own = self._catalog_name(name) not in (gpu.name for gpu in all_gpus())
        has_its_memory = not card.memory_mib or has_memory(self._builder.gpu(name), card.memory_mib)
        return is_users_own and has_its_memory and not _same_family(card)

    def _placeholder_type(self, card: GpuInfo, memory_mib: float) -> str:
        """Define a new type with the card's real memory and conservative speeds."""
        name, peers = card.name, _same_family(card) or all_gpus()
        tflops, rate = min(gpu.tflops for gpu in peers), min(gpu.memory_gbyte_s for gpu in peers)
        bf16 = not _BEFORE_BF16.search(name)
        memory_gib = round(memory_mib / 1024, 3)
        self._builder.define(
            name, GpuType(tflops=tflops, memory_gib=memory_gib, memory_gbyte_s=rate, bf16=bf16)
        )
        source = "its family" if _same_family(card) else "the catalog"
        figures = (
            f"{tflops:g} TFLOPS and {rate:g} GB/s, the lowest in {source}, and {'' if bf16 else 'no '}bf16"
        )
        self._builder.notes.assume(name, "gpu_types", f"{figures}, going by its name")
        remedy = "correct its tflops, memory_gbyte_s and bf16 in the spec, or name a like card with --gpu"
        self._builder.notes.warn(
            name, "gpu_types", f"not in the catalog, so its speed is a placeholder; {remedy}"
        )
        return name


def _same_family(card: GpuInfo) -> list[Gpu]:
    """The catalog's cards of its family, and of its memory if that is known and any has it."""
    family = [gpu for gpu in all_gpus() if _family(gpu.name) == _family(card.name)]
    alike = [gpu for gpu in family if has_memory(gpu, card.memory_mib or 0)]
    return alike or family


def _only_match(card: GpuInfo, memory_mib: float) -> str | None:
    """The one card of its family that has its memory, and any socket that its name gives."""
    traits = parse_spelling(card.name).traits
    alike = (gpu.name for gpu in _same_family(card) if has_memory(gpu, memory_mib))
    names = [name for name in alike if traits <= parse_spelling(name).traits]
    return names[0] if len(names) == 1 else None


def has_memory(gpu: Gpu, memory_mib: float) -> bool:
    """Whether the memory roughly matches. ECC takes a sixteenth on some cards."""
    return math.isclose(gpu.memory_gib * 1024, memory_mib, rel_tol=0.1)


def _family(name: str) -> str:
    return parse_spelling(name).part


def _what_is_missing(card: GpuInfo) -> str:
    query = AMD_QUERY if _AMD.search(card.name) else QUERY
    if card.hidden_memory:
        problem = f"The memory of {card.name or 'its GPU'} is unknown: the driver gave {card.hidden_memory}"
        return f"{problem}, as it does for a MIG slice or unified memory; {_ANSWER}"
    if family := _same_family(card):
        choices = either(gpu.name for gpu in family)
        problem = f"{show(card.name)} leaves the GPU's memory or socket unknown"
        return f"{problem}; give --gpu with {choices}, or add each node's output of {query}"
    if _family(card.name) in _UNINFORMATIVE_NAMES:
        problem = "The GPU model is missing"
    elif card.is_partial:
        problem = f"{show(card.name)} is not the whole name of any card in the catalog"
    else:
        problem = f"{show(card.name)} is not in the catalog, and its memory is unknown"
    return f"{problem}; add the output of {query}, or {_ANSWER}"
