"""A whole step: the tasks in their order, then the new weights."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from hetrl.cost.constants import ON_CPU, SAFE_MEMORY_SHARE
from hetrl.cost.correction import correction
from hetrl.cost.fitted import FITTED, Constants
from hetrl.cost.layout import Layout
from hetrl.cost.residency import choose_offload, peaks
from hetrl.cost.schedule import Span, schedule
from hetrl.cost.software import Software, software_on
from hetrl.cost.topology import Topology
from hetrl.cost.transfers import weight_seconds
from hetrl.cost.work import Work
from hetrl.spec.cluster import Cluster, Machine
from hetrl.spec.plan import Fits
from hetrl.spec.workload import Task, Workload

WEIGHT_USERS: dict[Task, tuple[Task, ...]] = {
    "actor_train": ("rollout", "actor_logprob"),
    "critic_train": ("critic_value",),
}
LINKED = frozenset(task for trainer, users in WEIGHT_USERS.items() for task in (trainer, *users))
"""The tasks that send or get new weights."""

Score = tuple[float, float]
"""Lower is better: first how badly it fits, then its seconds."""


def misfit(fullness: float) -> float:
    """0 if it fits, 1 if it is marginal, and past that the share of the memory that it needs."""
    return 0.0 if fullness <= SAFE_MEMORY_SHARE else max(1.0, fullness)


class Step(NamedTuple):
    """A plan with every choice made, and what it costs."""

    layouts: Mapping[Task, Layout]
    order: Sequence[Task]
    asynchronous: bool
    offloaded: frozenset[Task]
    spans: Mapping[Task, Span]
    weight_moves: Mapping[Task, Span]  # by trainer
    fullness: float
    seconds: float

    @property
    def scheduled_seconds(self) -> float:
        """When its last task and weight move have ended."""
        return max(move.end for move in self.weight_moves.values())

    @property
    def score(self) -> Score:
        return misfit(self.fullness), self.seconds

    @property
    def fits(self) -> Fits:
        return "no" if self.fullness > 1 else "marginal" if misfit(self.fullness) else "yes"


class Evaluator:
    """Costs steps of one workload on one cluster. Every solver and `evaluate` go through it."""

    def __init__(
        self,
        cluster: Cluster,
        workload: Workload,
        machines: Sequence[Machine] = (),
        software: Software | None = None,
        constants: Constants = FITTED,
    ) -> None:
        """`machines` stand in for the cluster's own, and `software` for that of the workload's engine."""
        self.workload, self.software = workload, software or software_on(cluster, workload.engine)
        constants = {**constants, **ON_CPU} if self.software.on_cpu else constants
        self.topology = Topology(cluster, workload.precision, self.software.trainer.tf32, constants, machines)
        # Tasks that do the same work share one object, and so all that is cached for it.
        works = {
            task: Work.of(workload, task, self.software, constants, correction(cluster, task))
            for task in workload.models
        }
        self.works = {
            task: next(other for other in works.values() if vars(other) == vars(work))
            for task, work in works.items()
        }
        self._weight_seconds = lru_cache(maxsize=min(256, self.topology.cache_size))(weight_seconds)

    @cached_property
    def other_seconds(self) -> float:
        """What a step takes outside its tasks and transfers."""
        corrections, work = self.topology.cluster.corrections, self.works["rollout"]
        if corrections and corrections.other_seconds is not None:
            return corrections.other_seconds
        padded = work.sequences * work.longest
        return padded * work.constants["driver_token_seconds"] if self.software.driver else 0.0

    def step(
        self,
        layouts: Mapping[Task, Layout],
        order: Sequence[Task],
        asynchronous: bool,
        offload: Mapping[Task, bool] | None = None,
    ) -> Step:
        """Tasks that `offload` leaves out stay resident where they fit."""
        offloaded = choose_offload(self.topology, layouts, offload or {})
        fullness = peaks(self.topology, layouts, offloaded).fullness
        if fullness > 1:  # a marginal fit on the GPUs may spare the hosts
            squeezed = choose_offload(self.topology, layouts, offload or {}, limit=1.0)
            fullness, offloaded = min(
                (fullness, offloaded),
                (peaks(self.topology, layouts, squeezed).fullness, squeezed),
                key=lambda x: x[0],
            )

        spans, end = schedule(layouts, order, offloaded, asynchronous)
        moves = {}
        for trainer, users in WEIGHT_USERS.items():
            if trainer in layouts:
                followers = tuple(layouts[user] for user in users if user in layouts)
                moves[trainer] = Span(end, self._weight_seconds(layouts[trainer], followers))
                end = moves[trainer].end
        return Step(layouts, order, asynchronous, offloaded, spans, moves, fullness, end + self.other_seconds)
