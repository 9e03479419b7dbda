"""A node's `gpu_link_gbyte_s`: measured by nccl-tests, or else estimated from how its GPUs are wired."""

import math
from dataclasses import replace

from hetrl.catalog.gpus import Gpu
from hetrl.cost.constants import FABRIC_EFFICIENCY
from hetrl.cost.topology import gpu_link_gbyte_s
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.formats.nccl import Collective
from hetrl.profiler.importers.formats.smi_topo import Wiring
from hetrl.spec.cluster import Machine
from hetrl.spec.wording import counted

KEY = "gpu_link_gbyte_s"

# One way, for one NVLink. The bridges of RTX and A40 cards bond four slower ones.
_NVLINK_GBYTE_S = 25
_BRIDGE_LINK_GBYTE_S = 14
_BRIDGE_LINKS = 4


def use_wiring(draft: Draft, node: str, wiring: Wiring) -> None:
    draft.notes.record(node, wiring)
    gpus, groups, entry = _gpus(draft, node), wiring.nvlink_groups, draft.node(node)
    is_whole = groups == [list(range(len(gpus)))]
    draft.notes.forget(node, "NVLink")
    if groups and not is_whole:
        problem = f"joins only the GPUs within each of {groups}"
        draft.notes.warn(node, "NVLink", f"{problem}; a node has one bus speed, so plans count on PCIe's")
    if len(gpus) < 2 or KEY in (entry.get("measured") or ()):
        return
    if is_whole:
        peak = _nvlink_peak(gpus, wiring)
        rate, reason = FABRIC_EFFICIENCY * peak, f"{FABRIC_EFFICIENCY:.0%} of its NVLinks' peak"
    else:
        peak = min(gpu.host_gbyte_s for gpu in gpus)
        rate = _default(node, [replace(gpu, link="pcie") for gpu in gpus])
        reason = "PCIe's usual rate, since NVLink does not join all its GPUs"
    if typed := not draft.notes.is_assumed(node, KEY) and entry.get(KEY):
        if typed <= peak:
            return
        reason += f" (the spec's {typed:g} was over the peak of {peak:g})"
    draft.notes.forget(node, KEY)
    is_default = math.isclose(rate, _default(node, gpus))
    draft.set_node(node, KEY, None if is_default else round(rate, 2))
    draft.notes.assume(node, KEY, f"{rate:.3g}, {reason}; nccl-tests would measure it")


def use_all_reduce(draft: Draft, node: str, test: Collective) -> None:
    """For a test that used no more GPUs than the node has."""
    gpus, busbw = _gpus(draft, node), test.largest.busbw
    is_whole = test.ranks == len(gpus) if test.ranks else test.compare_ranks(len(gpus)) == 0
    if not is_whole:
        # Some of the GPUs may be faster among themselves than all are, and hardly slower.
        is_slower = bool(test.hosts) and busbw < (draft.node(node).get(KEY) or _default(node, gpus))
        verdict = "all of them may be slower still" if is_slower else f"its {busbw:g} GB/s is not used"
        problem = f"did not run on all {counted(len(gpus), 'GPU')} of the node"
        draft.notes.warn(node, test.tool, f"{problem}, so {verdict}; run it with -g {len(gpus)}")
        if not is_slower:
            return
    draft.notes.forget(node, KEY)
    draft.set_node(node, KEY, busbw, measured=True)
    if not test.hosts:
        draft.notes.assume(node, KEY, "nccl-tests, which does not list its devices, ran inside this node")


def _gpus(draft: Draft, node: str) -> list[Gpu]:
    return [draft.gpu(name) for name in draft.gpu_names(node)]


def _default(node: str, gpus: list[Gpu]) -> float:
    return gpu_link_gbyte_s(Machine(node, tuple(gpus)))


def _nvlink_peak(gpus: list[Gpu], wiring: Wiring) -> float:
    """Through a switch, a GPU shows all its links to each neighbour, so their sum may be too many."""
    links = min(map(sum, wiring.nvlinks))
    if all(gpu.link == "nvlink" for gpu in gpus):
        return min(links * _NVLINK_GBYTE_S, *(gpu.link_gbyte_s for gpu in gpus))
    bonded = max(map(max, wiring.nvlinks))
    return bonded * (_BRIDGE_LINK_GBYTE_S if bonded <= _BRIDGE_LINKS else _NVLINK_GBYTE_S)
