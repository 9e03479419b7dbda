"""The best launch on pools that are already placed."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

from hetrl.backends.verl.arranging import ROLE_OF, Ranks, arrange, ranks_of, step_of
from hetrl.backends.verl.launch import Launch, ModelRole, Pool
from hetrl.backends.verl.search.roles import Fitted, Pins, RoleFitter
from hetrl.backends.verl.search.servers import Served, best_server
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.topology import Floats
from hetrl.spec.workload import Task
from hetrl.verl.placement import Group, Placement


class Trial(NamedTuple):
    evaluator: Evaluator
    launch: Launch
    placement: Placement
    step: Step


def trial_of(evaluator: Evaluator, launch: Launch, placement: Placement) -> Trial:
    arranged = arrange(evaluator, launch, ranks_of(evaluator.topology, placement))
    return Trial(evaluator, launch, placement, step_of(evaluator, arranged))


class Tuner:
    def __init__(self, evaluator: Evaluator, pins: Pins | None = None, even: bool = False) -> None:
        self.evaluator, self._pins, self._even = evaluator, pins or {}, even
        self._models = tuple(dict.fromkeys(ROLE_OF[task] for task in evaluator.works if task in ROLE_OF))
        self._trainers: dict[tuple[Ranks, tuple[ModelRole, ...]], Fitted | None] = {}
        self._alone: dict[tuple[Task, tuple[Group, ...]], Served | None] = {}

    def quick(self, placement: Placement) -> Trial | None:
        """With every model waiting on the host, which costs little; or with none, if that does not fit."""
        trial = self._trial(placement, self._models)
        return trial if not trial or trial.step.fits == "yes" else _best([trial, self._trial(placement, ())])

    def thorough(self, placement: Placement) -> Trial | None:
        return _best([self._trial(placement, offloaded) for offloaded in self._ways_to_offload()])

    def trainer(
        self, groups: tuple[Group, ...], offloaded: tuple[ModelRole, ...] | None = None
    ) -> Fitted | None:
        """Every model that is trained or scored on this pool."""
        key = self._ranks(groups), self._models if offloaded is None else offloaded
        if key not in self._trainers:
            self._trainers[key] = RoleFitter(self.evaluator, key[0], self._pins, self._even).best(key[1])
        return self._trainers[key]

    def server(self, task: Task, groups: tuple[Group, ...], resident: Floats | None = None) -> Served | None:
        """On a pool of its own, unless it is beside what is `resident`."""
        if resident is None and (task, groups) in self._alone:
            return self._alone[task, groups]
        topology, work, pins = self.evaluator.topology, self.evaluator.works[task], self._pins.get(task, {})
        served = best_server(topology, work, self._ranks(groups), len(groups[0].gpus), resident, pins)
        return self._alone.setdefault((task, groups), served) if resident is None else served

    def _ranks(self, groups: tuple[Group, ...]) -> Ranks:
        return ranks_of(self.evaluator.topology, {"trainer": groups})["trainer"]

    def _ways_to_offload(self) -> Iterator[tuple[ModelRole, ...]]:
        """Under FSDP the reference has no choice."""
        megatron = self.evaluator.workload.engine == "verl-megatron"
        for count in range(len(self._models) + 1):
            for chosen in combinations(self._models, count):
                if megatron or "reference" in chosen or "reference" not in self._models:
                    yield chosen

    def _trial(self, placement: Placement, offloaded: tuple[ModelRole, ...]) -> Trial | None:
        evaluator, pools = (
            self.evaluator,
            {name: Pool(len(own), len(own[0].gpus)) for name, own in placement.items()},
        )
        if not (trainer := self.trainer(placement["trainer"], offloaded)):
            return None
        servers = []
        names: tuple[Literal["rollout", "reward"], ...] = ("rollout", "reward")
        for name in names:
            if name in evaluator.works:
                beside = None if name in placement else trainer.resident
                if not (served := self.server(name, placement.get(name, placement["trainer"]), beside)):
                    return None
                servers.append(served.server)
        return trial_of(evaluator, Launch(evaluator.workload, pools, trainer.roles, *servers), placement)


def _best(trials: Sequence[Trial | None]) -> Trial | None:
    return min(filter(None, trials), key=lambda trial: trial.step.score, default=None)


def back_ends(evaluator: Evaluator) -> list[Evaluator]:
    """`verl` is either of the two."""
    if evaluator.workload.engine != "verl":
        return [evaluator]
    workloads = (
        evaluator.workload.model_copy(update={"engine": name}) for name in ("verl-fsdp", "verl-megatron")
    )
    return [Evaluator(evaluator.topology.cluster, workload) for workload in workloads]
