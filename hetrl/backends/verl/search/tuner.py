"""The best launch on pools that are already placed, pool by pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

from hetrl.backends.verl.arranging import (
    ROLE_OF,
    EvaluatedLaunch,
    Ranks,
    evaluate_launch,
    ranks_of,
    role_of,
)
from hetrl.backends.verl.launch import Launch, ModelRole, Pool, Role, Server
from hetrl.backends.verl.search.pools import Groups
from hetrl.backends.verl.search.roles import Pins, RoleTuner, TunedRoles
from hetrl.backends.verl.search.servers import ScoredServer, best_server
from hetrl.backends.verl.software import uses_megatron
from hetrl.cost.constraints import DEFAULT_MAX_STAGES
from hetrl.cost.evaluator import Evaluator, Score
from hetrl.cost.topology import Floats
from hetrl.solver.budget import Budget
from hetrl.spec.workload import Task, Workload
from hetrl.verl.placement import Placement

_ELSEWHERE = Server(1, 1.0, 1)  # stands for a rollout that is in another part


@dataclass(frozen=True, eq=False)
class PartialLaunch:
    """Some pools of a launch, and what runs on them."""

    score: Score
    placement: Placement
    roles: dict[ModelRole, Role]
    servers: dict[Task, Server]

    def launch(self, workload: Workload) -> Launch:
        pools = {name: Pool(len(groups), len(groups[0].gpus)) for name, groups in self.placement.items()}
        rollout, reward = self.servers.get("rollout", _ELSEWHERE), self.servers.get("reward")
        return Launch(workload, pools, self.roles, rollout, reward)


def joined(parts: Sequence[PartialLaunch]) -> PartialLaunch:
    """Its score is that of pools which run side by side."""
    placement = {name: groups for part in parts for name, groups in part.placement.items()}
    return PartialLaunch(
        (max(part.score[0] for part in parts), max(part.score[1] for part in parts)),
        {name: placement[name] for name in ("trainer", "rollout", "reward") if name in placement},
        {name: role for part in parts for name, role in part.roles.items()},
        {task: server for part in parts for task, server in part.servers.items()},
    )


class Tuner:
    def __init__(
        self,
        evaluator: Evaluator,
        pins: Pins,
        even: bool = False,
        max_stages: int = DEFAULT_MAX_STAGES,
        budget: Budget | None = None,
    ) -> None:
        self.evaluator, self.pins, self._even, self._max_stages = evaluator, pins, even, max_stages
        self._budget = budget or Budget()
        self._role_tuner = cache(self._new_role_tuner)
        self.trainer_pool, self.engine_pool = cache(self._trainer_pool), cache(self._engine_pool)
        models = tuple(
            dict.fromkeys(role_of(evaluator.workload, task) for task in evaluator.costs if task in ROLE_OF)
        )
        # From all of them to none. Under FSDP the reference has no choice.
        self.ways_to_offload = [
            chosen
            for count in range(len(models), -1, -1)
            for chosen in combinations(models, count)
            if uses_megatron(evaluator) or "reference" in chosen or "reference" not in models
        ]

    def best(self, placement: Placement) -> EvaluatedLaunch | None:
        """Of every way to offload."""
        evaluator, sync, trials = self.evaluator, self.pins.get("trainer", {}).get("weight_sync"), []
        apart = [self.engine_pool(own, placement[own]) for own in ("rollout", "reward") if own in placement]
        tasks = tuple(evaluator.costs.keys() - placement)
        for offloaded in reversed(self.ways_to_offload):
            parts = [self.trainer_pool(placement["trainer"], offloaded, tasks), *apart]
            if all(parts):
                launch = (
                    joined(list(filter(None, parts)))
                    .launch(evaluator.workload)
                    ._replace(weight_sync=sync or "full")
                )
                trials.append(evaluate_launch(evaluator, launch, placement, chooses_sync=not sync))
        return min(trials, key=lambda trial: trial.step.score, default=None)

    def _trainer_pool(
        self, groups: Groups, offloaded: tuple[ModelRole, ...], tasks: tuple[Task, ...]
    ) -> PartialLaunch | None:
        """Every model that is trained or scored, and the engines of any of `tasks` that have them."""
        tuned: TunedRoles | None = self._role_tuner(self._ranks(groups)).best(offloaded)
        if not tuned:
            return None
        servers: dict[Task, Server] = {}
        for task in (task for task in tasks if task not in ROLE_OF):
            if not (scored := self._server(task, groups, tuned.resident)):
                return None
            servers[task] = scored.server
        return PartialLaunch(tuned.score, {"trainer": groups}, tuned.roles, servers)

    def _engine_pool(self, task: Task, groups: Groups) -> PartialLaunch | None:
        scored = self._server(task, groups, None)
        placement: Placement = {"rollout" if task == "rollout" else "reward": groups}
        return scored and PartialLaunch(scored.score, placement, {}, {task: scored.server})

    def _server(self, task: Task, groups: Groups, resident: Floats | None) -> ScoredServer | None:
        self._budget.check()
        ranks, pins = self._ranks(groups), self.pins.get(task, {})
        return best_server(self.evaluator, task, ranks, len(groups[0].gpus), resident, pins)

    def _new_role_tuner(self, ranks: Ranks) -> RoleTuner:
        return RoleTuner(self.evaluator, ranks, self.pins, self._even, self._max_stages, self._budget)

    def _ranks(self, groups: Groups) -> Ranks:
        return ranks_of(self.evaluator.topology, {"trainer": groups})["trainer"]
