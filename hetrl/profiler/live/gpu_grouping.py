"""Groups measured GPUs into types. GPUs share a type if they differ by no more than noise."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from hetrl.catalog.gpus import find_gpu
from hetrl.errors import InputError
from hetrl.profiler.live.cluster_probe import ProbeResults
from hetrl.profiler.live.measurements import GpuRef, rounded
from hetrl.spec.limits import MAX_GPU_TYPES

# The ratio by which each figure may differ within a type.
_ALIKE = {"tflops": 1.1, "memory_gib": 1.03, "memory_gbyte_s": 1.25, "host_gbyte_s": 1.5}
_STAND_IN_MEMORY_SHARE = 0.5


class GpuGrouping(NamedTuple):
    types: dict[str, dict[str, Any]]  # the spec's `gpu_types`
    of: dict[GpuRef, str]


def spec_figures(results: ProbeResults, gpu_ref: GpuRef) -> dict[str, float]:
    """A GPU's measurements under the keys of `gpu_types`. The matmul rate is the best over all sizes."""
    samples, device_info = results.figures[gpu_ref], results.devices[gpu_ref]

    def best(key: str) -> float:
        return max((sample.median for name, sample in samples.items() if name.startswith(key)), default=0.0)

    figures = {
        key: best(key) for key in ("tflops", "fp32_tflops", "memory_gbyte_s", "host_gbyte_s", "layer_ms")
    }
    if device_info.cuda:
        return figures | {"memory_gib": device_info.memory_gib}
    host = results.hosts[gpu_ref.node]
    sharing = sum(
        results.resources[n].gpus for n in results.nodes if results.hosts[n].host_name == host.host_name
    )
    memory = _STAND_IN_MEMORY_SHARE * host.memory_gib / sharing
    return figures | {"tflops": figures["fp32_tflops"], "memory_gib": memory}


def group_gpus(results: ProbeResults) -> GpuGrouping:
    """Group the GPUs into types. The fastest type of a model keeps its name; slower ones are numbered."""
    figures = {gpu_ref: spec_figures(results, gpu_ref) for gpu_ref in results.gpu_refs}
    looseness = 1.0
    while len(groups := _groups(results, figures, looseness)) > MAX_GPU_TYPES // 2:
        looseness *= 2
    grouping, seen = GpuGrouping({}, {}), Counter[str]()
    for gpu_refs in groups:
        device_info = results.devices[gpu_refs[0]]
        card = catalog_name(device_info.name) if device_info.cuda else None
        model = card or (device_info.name if device_info.cuda else "CPU")
        seen[model] += 1
        name = model if seen[model] == 1 else f"{model}-slower-{seen[model] - 1}"
        entry: dict[str, Any] = {
            key: rounded(median(figures[p][key] for p in gpu_refs)) for key in figures[gpu_refs[0]]
        }
        entry["memory_gib"] = round(min(figures[gpu_ref]["memory_gib"] for gpu_ref in gpu_refs), 2)
        if device_info.cuda:
            entry = {
                "like": card if name != model else None,
                **entry,
                "bf16": device_info.bf16,
                "measured": [*entry],
            }
        else:
            entry = {
                "cpu": True,
                **entry,
                "measured": [k for k in entry if k not in ("tflops", "memory_gib")],
            }
        grouping.types[name] = entry
        grouping.of.update(dict.fromkeys(gpu_refs, name))
    return grouping


def catalog_name(driver_name: str) -> str | None:
    try:
        return find_gpu(driver_name).name
    except InputError:
        return None


def _groups(
    results: ProbeResults, figures: Mapping[GpuRef, Mapping[str, float]], looseness: float
) -> list[list[GpuRef]]:
    def fits(gpu_ref: GpuRef, group: Sequence[GpuRef]) -> bool:
        own, other = figures[gpu_ref], figures[group[0]]
        return results.devices[gpu_ref].name == results.devices[group[0]].name and all(
            max(own[key] / other[key], other[key] / own[key]) <= ratio**looseness
            for key, ratio in _ALIKE.items()
        )

    groups: list[list[GpuRef]] = []
    for gpu_ref in sorted(figures, key=lambda gpu_ref: -figures[gpu_ref]["tflops"]):
        if group := next((group for group in groups if fits(gpu_ref, group)), None):
            group.append(gpu_ref)
        else:
            groups.append([gpu_ref])
    return groups
