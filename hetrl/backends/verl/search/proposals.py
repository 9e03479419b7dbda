"""The pools that each solver tries for verl."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from hetrl.backends.verl.search.pools import Groups, Host, alone, gpu_count, packings
from hetrl.backends.verl.search.survey import Prospect, Surveyor
from hetrl.backends.verl.search.tuner import Tuner
from hetrl.solver.goal import Goal
from hetrl.verl.placement import Placement

Beaten = Callable[[float], bool]
"""Whether the best plan so far fits, and is as good as this floor."""

_PROSPECTS = 24  # pools for the trainer that `hybrid` tries with each back end, on up to 64 GPUs


def proposals(solver: str, tuner: Tuner, goal: Goal, beaten: Beaten) -> Iterator[Placement]:
    surveyor, gpus = Surveyor(tuner, goal, every_size=solver == "ilp"), len(tuner.evaluator.topology.names)
    effort = math.ceil(_PROSPECTS / max(1.0, gpus / 64) ** 0.5)
    if not surveyor.hosts:
        return
    if solver in ("hybrid", "ilp"):
        yield from map(alone, surveyor.roomiest())
        hopeful = _hopeful(surveyor.prospects(), beaten)
        for tried, trainer in enumerate(hopeful):
            if solver == "hybrid" and tried >= (effort if beaten(math.inf) else 3 * effort):
                return
            yield from surveyor.placements(trainer)
        return
    if solver != "split":
        yield from map(alone, packings(sorted(surveyor.hosts, key=lambda host: -host.speed), gpus))
    asynchronous = tuner.evaluator.workload.mode == "async"
    if solver == "split" and asynchronous:
        hosts = {host.name: host for host in surveyor.hosts}
        alike = [p for p in surveyor.prospects() if _is_alike([hosts[group.node] for group in p.groups])]
        for trainer in islice(_hopeful(alike, beaten), math.ceil(effort / 4)):
            yield from (own for own in surveyor.placements(trainer, _is_alike) if "rollout" in own)
    if solver == "grouped" and (asynchronous or "reward" in tuner.evaluator.works):
        for trainer in islice(_hopeful(surveyor.prospects(), beaten), math.ceil(effort / 4)):
            yield from (
                own for own in surveyor.placements(trainer) if sum(map(gpu_count, own.values())) == gpus
            )


def _hopeful(prospects: Sequence[Prospect], beaten: Beaten) -> Iterator[Groups]:
    return (groups for floor, groups in prospects if not beaten(floor))


def _is_alike(hosts: Sequence[Host]) -> bool:
    return len({(host.speed, host.region) for host in hosts}) == 1 and not any(host.mixed for host in hosts)
