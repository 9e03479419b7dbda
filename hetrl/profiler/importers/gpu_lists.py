"""One machine's GPUs from nvidia-smi's lists of them, which may each have other columns."""

from collections.abc import Sequence

from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import ONE_AT_A_TIME, QUERY, Card, some
from hetrl.profiler.importers.formats.smi_csv import GpuList
from hetrl.profiler.importers.identification import has_memory


def merge_lists(draft: Draft, node: str, lists: Sequence[GpuList]) -> list[Card]:
    first, cards = lists[0], lists[0].cards
    for other in lists[1:]:
        if len(other.rows) != len(cards) or any(map(_differ, cards, other.cards)):
            raise other.refusal(f"Those are not the GPUs that {first.path} lists first; {ONE_AT_A_TIME}")
        cards = list(map(_filled, cards, other.cards))
    if len(lists) > 1:
        problem = f"{len(lists)} lists of like GPUs are taken as one machine's"
        draft.notes.warn(node, "gpu", f"{problem}; if they are of several, {ONE_AT_A_TIME}")
    if first.indexes != [str(index) for index in range(len(cards))]:
        problem = f"nvidia-smi listed only GPUs {some(first.indexes)}"
        draft.notes.warn(node, "gpu", f"{problem}, which the spec numbers from 0")
    for found in lists:
        if len(found.unnumbered_times) > 1:
            problem = "each row of a CSV with timestamps and no index is taken as a GPU"
            draft.notes.warn(node, "gpu", f"{problem}; if nvidia-smi looped, give the output of {QUERY}")
        if not found.has_header:
            _check_guesses(draft, node, found)
    return cards


def _differ(one: Card, other: Card) -> bool:
    pairs = (one.name, other.name), (one.uuid, other.uuid)
    return any(a and b and a != b for a, b in pairs)


def _filled(card: Card, other: Card) -> Card:
    return other._replace(**{key: value for key, value in card._asdict().items() if value})


def _check_guesses(draft: Draft, node: str, found: GpuList) -> None:
    for card in found.cards:
        if card.memory_mib:
            gpu = draft.find_gpu(card.name)
            if gpu and not has_memory(gpu, card.memory_mib):
                problem = f"With no header, {card.memory_mib:g} may not be the total memory of {gpu.name}"
                raise found.refusal(
                    f"{problem}, which has {gpu.memory_gib:g} GiB; give the output of {QUERY}"
                )
            draft.notes.assume(
                node, "gpu", "the CSV has no header, so its largest amount is taken as memory.total"
            )
    if any("Enabled" in row.values() for row in found.rows):
        problem = "a column with no header says Enabled"
        draft.notes.warn(node, "gpu", f"{problem}; if that is the MIG mode, the GPU is not one usable device")
