"""From each GPU's figures to a few types. GPUs share a type where they differ by no more than noise."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from hetrl.catalog.gpus import find_gpu
from hetrl.errors import InputError
from hetrl.profiler.live.findings import Place, rounded
from hetrl.profiler.live.survey import Survey
from hetrl.spec.limits import MAX_GPU_TYPES

# The ratio by which each figure may differ within a type.
_ALIKE = {"tflops": 1.1, "memory_gib": 1.03, "memory_gbyte_s": 1.25, "host_gbyte_s": 1.5}
_STAND_IN_MEMORY_SHARE = 0.5


class Kinds(NamedTuple):
    types: dict[str, dict[str, Any]]  # the spec's `gpu_types`
    of: dict[Place, str]


def spec_figures(survey: Survey, place: Place) -> dict[str, float]:
    """Under the keys of `gpu_types`. A matrix rate is the best of its sizes."""
    samples, processor = survey.figures[place], survey.processors[place]

    def best(key: str) -> float:
        return max((sample.median for name, sample in samples.items() if name.startswith(key)), default=0.0)

    figures = {
        key: best(key) for key in ("tflops", "fp32_tflops", "memory_gbyte_s", "host_gbyte_s", "layer_ms")
    }
    if processor.cuda:
        return figures | {"memory_gib": processor.memory_gib}
    computer = survey.computers[place.node]
    sharing = sum(
        survey.listings[n].gpus for n in survey.nodes if survey.computers[n].host_name == computer.host_name
    )
    memory = _STAND_IN_MEMORY_SHARE * computer.memory_gib / sharing
    return figures | {"tflops": figures["fp32_tflops"], "memory_gib": memory}


def gpu_kinds(survey: Survey) -> Kinds:
    """The quickest type of a model has its plain name, and slower ones a number."""
    figures = {place: spec_figures(survey, place) for place in survey.places}
    looseness = 1.0
    while len(groups := _groups(survey, figures, looseness)) > MAX_GPU_TYPES // 2:
        looseness *= 2
    kinds, seen = Kinds({}, {}), Counter[str]()
    for places in groups:
        processor = survey.processors[places[0]]
        card = catalog_name(processor.name) if processor.cuda else None
        model = card or (processor.name if processor.cuda else "CPU")
        seen[model] += 1
        name = model if seen[model] == 1 else f"{model}-slower-{seen[model] - 1}"
        entry: dict[str, Any] = {
            key: rounded(median(figures[p][key] for p in places)) for key in figures[places[0]]
        }
        entry["memory_gib"] = round(min(figures[place]["memory_gib"] for place in places), 2)
        if processor.cuda:
            entry = {
                "like": card if name != model else None,
                **entry,
                "bf16": processor.bf16,
                "measured": [*entry],
            }
        else:
            entry = {
                "cpu": True,
                **entry,
                "measured": [k for k in entry if k not in ("tflops", "memory_gib")],
            }
        kinds.types[name] = entry
        kinds.of.update(dict.fromkeys(places, name))
    return kinds


def catalog_name(driver_name: str) -> str | None:
    try:
        return find_gpu(driver_name).name
    except InputError:
        return None


def _groups(
    survey: Survey, figures: Mapping[Place, Mapping[str, float]], looseness: float
) -> list[list[Place]]:
    def fits(place: Place, group: Sequence[Place]) -> bool:
        own, other = figures[place], figures[group[0]]
        return survey.processors[place].name == survey.processors[group[0]].name and all(
            max(own[key] / other[key], other[key] / own[key]) <= ratio**looseness
            for key, ratio in _ALIKE.items()
        )

    groups: list[list[Place]] = []
    for place in sorted(figures, key=lambda place: -figures[place]["tflops"]):
        if group := next((group for group in groups if fits(place, group)), None):
            group.append(place)
        else:
            groups.append([place])
    return groups
