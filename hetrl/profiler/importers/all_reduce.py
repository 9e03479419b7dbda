"""What an all-reduce measured: the bus inside a node, the network, or nothing."""

from hetrl.profiler.importers import bus
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.formats.nccl import COMMAND, Collective
from hetrl.profiler.importers.network import Network
from hetrl.spec.limits import MIB

# Of their full bus bandwidth, eight A100s reach 28% at 4 MiB, 67% at 32 MiB and 86% at 128 MiB.
_USABLE_BYTES = 32 * MIB
_AMPLE_BYTES = 128 * MIB


def weight(test: Collective) -> tuple[int, int, float]:
    """Greater for the test that says more."""
    return test.ranks or 0, test.largest.size, test.largest.busbw


def flaw(test: Collective) -> str | None:
    if test.largest.size < _USABLE_BYTES:
        return f"{test.largest.size / MIB:g} MiB is too small to show the link's speed"
    return None if test.largest.busbw else "one rank has nobody to talk to"


def use(draft: Draft, network: Network, test: Collective, nodes: list[str]) -> None:
    """`nodes` are those that it is known to have run on."""
    targets = network.targets(test, nodes)
    of = targets[0].of
    for target in targets:
        draft.notes.record(target.of, test)
        draft.notes.forget(target.of, test.tool)
    if problem := flaw(test):
        draft.notes.warn(of, test.tool, f"{problem}, so it is not used; run {COMMAND}")
        return
    if len(targets) > 1 or targets[0].regions or _left_node(test, len(draft.gpu_names(of))):
        network.use_all_reduce(test, targets)
    else:
        bus.use_all_reduce(draft, of, test)
    if (size := test.largest.size) < _AMPLE_BYTES:
        draft.notes.warn(of, test.tool, f"{size / MIB:g} MiB is small, and gives a lower bound; add -e 4G")


def _left_node(test: Collective, gpus: int) -> bool:
    return not gpus or len(test.hosts) > 1 or (test.ranks or 0) > gpus or test.compare_ranks(gpus) > 0
