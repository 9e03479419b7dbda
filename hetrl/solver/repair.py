"""Drafts know nothing of the hosts' memory. One that overfills a host gives up a little at a time."""

from collections.abc import Iterator

import numpy as np

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.residency import peaks
from hetrl.cost.topology import Floats
from hetrl.solver.candidate import Candidate
from hetrl.solver.space import Space, Trial
from hetrl.solver.tuning import ROOMS

_MOST_CHANGES = 12


def repaired(space: Space, trial: Trial, to_beat: float) -> Trial:
    """It stops once it fits, or takes `to_beat` seconds."""
    for _ in range(_MOST_CHANGES):
        over = _overflow(space, trial)
        if not over.any() or trial.step.seconds >= to_beat:
            break
        options: list[tuple[float, int, Trial]] = []
        for candidate in _leaner(space, trial.candidate, int(over.argmax())):
            if (other := space.evaluate(candidate, to_beat)) and (
                freed := (over - _overflow(space, other)).sum()
            ) > 0:
                options.append((max(1e-9, other.fitness[1] - trial.fitness[1]) / freed, len(options), other))
        if not options:
            break
        trial = min(options)[-1]
    return trial


def _overflow(space: Space, trial: Trial) -> Floats:
    """Bytes by node."""
    topology = space.evaluator.topology
    gpus, hosts, _ = peaks(topology, trial.step.layouts, trial.step.offloaded)
    on_gpus = np.bincount(topology.node_of, np.maximum(0, gpus - SAFE_MEMORY_SHARE * topology.memory))
    over: Floats = np.maximum(0, hosts - SAFE_MEMORY_SHARE * topology.host_memory) + on_gpus
    return over


def _leaner(space: Space, candidate: Candidate, node: int) -> Iterator[Candidate]:
    """A task that does not train leaves a class of the node, or is held to less room and so cut finer."""
    topology = space.evaluator.topology
    indexes = [
        index for index, gpu_class in enumerate(space.classes) if node in topology.node_of[gpu_class.gpus]
    ]
    for task in (task for task, work in enumerate(space.works) if work.kind != "train"):
        for index in indexes:
            if candidate.counts[index][task]:
                yield candidate.with_counts(
                    index, [n * (t != task) for t, n in enumerate(candidate.counts[index])]
                )
        style = candidate.styles[task]
        if any(candidate.counts[index][task] for index in indexes):
            for room in [room for room in ROOMS if room < style.room][1:3]:
                yield candidate.with_style(task, style._replace(room=room))
