"""The memory that the driver reports, as an entry of `gpu_types`."""

import math
from collections.abc import Sequence

from hetrl.catalog.gpus import all_gpus
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import Card

_SAME_MEMORY = 0.02  # driver versions reserve more or less of a card


def sized_types(draft: Draft, node: str, cards: Sequence[Card], names: Sequence[str]) -> list[str]:
    """`names` are the types of the node's cards, whatever their memory."""
    if not any(card.memory_mib for card in cards):
        return list(names)
    elsewhere = {name for other in draft.machines_besides(node) for name in draft.gpu_names(other)}
    taken, sized = {draft.gpu(name).name for name in elsewhere}, []
    for card, name in zip(cards, names, strict=True):
        own = draft.gpu(name).name
        sized.append(_with_memory(draft, name, card.memory_mib, own in taken) if card.memory_mib else name)
        taken.add(own)
    return sized


def _with_memory(draft: Draft, name: str, memory_mib: float, is_shared: bool) -> str:
    """The type with that memory: itself, or a copy if it has another amount elsewhere in the cluster."""
    gpu, entry, memory_gib = draft.gpu(name), draft.gpu_type(name), round(memory_mib / 1024, 3)
    if is_shared and not math.isclose(gpu.memory_gib, memory_gib, rel_tol=_SAME_MEMORY):
        name = f"{gpu.name} with {memory_mib:g} MiB"
        if not entry.like and any(card.name == gpu.name for card in all_gpus()):
            entry = entry.model_copy(update={"like": gpu.name})
    elif is_shared and "memory_gib" in gpu.measured:
        memory_gib = min(memory_gib, gpu.memory_gib)
    measured = tuple(dict.fromkeys((*(entry.measured or ()), "memory_gib")))
    draft.define(name, entry.model_copy(update={"memory_gib": memory_gib, "measured": measured}))
    return name
