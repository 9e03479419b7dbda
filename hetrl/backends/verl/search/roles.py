"""The quickest degrees and micro-batches for the models on the trainer's pool."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from hetrl.backends.verl.arranging import ROLE_OF, Arrangement, Ranks, arrange_role, role_of
from hetrl.backends.verl.gpu_rules import before_ampere
from hetrl.backends.verl.launch import Batching, ModelRole, Role, logit_copies
from hetrl.backends.verl.software import uses_megatron
from hetrl.cost.caching import cached
from hetrl.cost.evaluator import Evaluator, Score
from hetrl.cost.hardware import Hardware, find_hardware
from hetrl.cost.parallel import split_evenly
from hetrl.cost.residency import TRAINER_OF, verl_state
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats
from hetrl.solver.budget import Budget
from hetrl.solver.columns.tuning import balanced_layers
from hetrl.spec.model import Model
from hetrl.spec.workload import TRAINING_TASKS, Task

Pins = Mapping[str, Mapping[str, Any]]
"""What a typed plan or a launch has settled: fields of a `Role` or a `Server`, by the name of each."""

_DEGREES = ("tensor", "layers", "sequence", "expert", "expert_tensor", "shard")
_MOST_TENSOR, _MOST_SEQUENCE = 16, 32
_AMPLE_TOKENS = 32768  # on one GPU; a larger micro-batch is no quicker
_SHORT_TOKENS = 2048  # no sequence is split into smaller parts than this


class TunedRoles(NamedTuple):
    """The actor, its reference and the critic, with every choice made."""

    score: Score
    roles: dict[ModelRole, Role]
    resident: Floats  # bytes on each rank while other tasks run


class _ScoredRole(NamedTuple):
    score: Score
    role: Role


def degrees(trained: Sequence[TaskCost], gpus: int, megatron: bool, max_stages: int) -> Iterator[Role]:
    """Every parallel strategy on so many GPUs whose replicas divide an update. All models share one."""
    sequences, longest = trained[0].sequences // trained[0].updates, trained[0].longest
    models, divisors = [cost.model for cost in trained], _divisors(gpus, _MOST_SEQUENCE)
    splits = [n for n in divisors if all(model.splits_over(n) for model in models)]
    if not megatron:
        yield from (Role(Batching(), sequence=n) for n in splits if sequences % (gpus // n) == 0)
        return
    cp_sizes = [n for n in divisors if n == 1 or longest >= n * _SHORT_TOKENS]
    pp_sizes = _divisors(gpus, min(max_stages, *(model.layers for model in models)))
    for tensor, cp_size, pp_size in product((n for n in splits if n <= _MOST_TENSOR), cp_sizes, pp_sizes):
        replicas, rest = divmod(gpus, tensor * cp_size * pp_size)
        if not rest and sequences % replicas == 0:
            # With CP, Megatron would divide the experts over that first, which a plan cannot say.
            common = math.gcd(replicas, *(model.experts or 1 for model in models)) if cp_size == 1 else 1
            layers = (1,) * pp_size if pp_size > 1 else ()
            role = Role(Batching(), tensor=tensor, layers=layers, sequence=cp_size)
            yield from (
                role._replace(**expert_sizes(ways, tensor, models)) for ways in _divisors(common, common)
            )


def expert_sizes(ways: int, tensor: int, models: Sequence[Model]) -> dict[str, Any]:
    """Megatron's, for `ways` replicas that divide the experts. Whole experts need no all-gather of tokens."""
    if ways > 1 < tensor and all(model.experts % (ways * tensor) == 0 for model in models):
        return {"expert": ways * tensor, "expert_tensor": 1}
    return {"expert": ways}


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


@cached(64)
def _at_longest(cost: TaskCost) -> TaskCost:
    return cost.with_tokens(cost.longest)


class RoleTuner:
    def __init__(
        self, evaluator: Evaluator, ranks: Ranks, pins: Pins, even: bool, max_stages: int, budget: Budget
    ) -> None:
        """With `even`, stages have as many layers as each other whatever their GPUs."""
        self._costs, self._topology, self._ranks = evaluator.costs, evaluator.topology, ranks
        self._pins, self._even, self._megatron = pins, even, uses_megatron(evaluator)
        self._evaluator, self._max_stages, self._budget = evaluator, max_stages, budget
        self.best = cache(self._best_of_all)
        self._memory, self._reserve = self._topology.memory[list(ranks)], self._topology.reserve[list(ranks)]
        # With the role of each. A model's training comes first.
        self._tasks = {task: role_of(evaluator.workload, task) for task in ROLE_OF if task in self._costs}
        self._trainings = [task for task in self._tasks if task in TRAINING_TASKS]
        self._hardware: dict[tuple[tuple[int, ...], int], Hardware] = {}
        self._degrees_are_pinned = "tensor" in pins.get("actor", {})
        self._pins = {**pins, "actor": {**self._actor_settings(), **pins.get("actor", {})}}
        if not self._megatron and before_ampere(self._topology, ranks):
            plain = {"flash_attention": False, "padded": True, "logit_copies": None}
            self._pins = {name: {**self._pins.get(name, {}), **plain} for name in (*pins, *ROLE_OF.values())}
        self._padded = any(own.get("padded") for own in self._pins.values())

    def _actor_settings(self) -> dict[str, Any]:
        """Those that follow from the workload. FSDP's loss scaler for fp16 takes only fp32 weights."""
        workload = self._evaluator.workload
        settings: dict[str, Any] = {"lora": bool(workload.lora)}
        if not self._megatron:
            settings["logit_copies"] = logit_copies((workload.training or {}).get("temperature"))
            settings["frozen_bits"] = 32 if workload.lora and workload.precision == "fp16" else 16
        return settings

    def _best_of_all(self, offloaded: tuple[ModelRole, ...]) -> TunedRoles | None:
        """The host does the optimizer's work only where nothing else fits."""
        best = self._best(offloaded, on_host=False)
        if best and best.score[0] and (last_resort := self._best(offloaded, on_host=True)):
            return last_resort if last_resort.score[0] < best.score[0] else best
        return best

    def _best(self, offloaded: Collection[ModelRole], on_host: bool) -> TunedRoles | None:
        """A replica's own time is quick to find, and leaves few strategies to cost with their traffic."""
        roughs, best = [self._fit(self._roles(own, offloaded, on_host)) for own in self._strategies()], None
        for rough in sorted(roughs, key=lambda tuned: tuned.score):
            if best and rough.score >= best.score:
                break
            arranged = (self._arranged(task, rough.roles[name]) for task, name in self._tasks.items())
            seconds = (own.layout(self._topology).seconds for own in arranged)
            whole = rough._replace(score=(rough.score[0], sum(seconds)))
            best = whole if not best or whole.score < best.score else best
        return best

    def _strategies(self) -> Iterator[Role]:
        """FSDP shards over the whole pool, or over a few GPUs with copies beyond them."""
        gpus, nodes = len(self._ranks), self._topology.node_of[list(self._ranks)]
        node, trained = int((nodes == nodes[0]).sum()), [self._costs[task] for task in self._trainings]
        pinned = [Role(Batching())._replace(**self._pins["actor"])] if self._degrees_are_pinned else None
        strategies = degrees(trained, gpus, self._megatron, self._max_stages)
        legal = (strategy for strategy in strategies if strategy.sequence == 1 or not self._padded)
        sequence = self._pins.get("actor", {}).get("sequence")
        for strategy in pinned or (
            own for own in legal if sequence in (None, own.sequence) and self._is_allowed(own)
        ):
            yield strategy
            for shard in (
                () if self._megatron else sorted({strategy.sequence, node // 2, node, 2 * node, 4 * node})
            ):
                if 1 < shard < gpus and gpus % shard == shard % strategy.sequence == 0:
                    yield strategy._replace(shard=shard)

    def _is_allowed(self, strategy: Role) -> bool:
        """Whether its replicas keep to the constraints, and are as many as they must be."""
        gpus = self._arranged("actor_train", strategy._replace(training=Batching(1))).gpus
        may_cross = self._evaluator.constraints.replicas_cross_regions
        replicas = self._pins.get("trainer", {}).get("replicas", len(gpus))
        return len(gpus) == replicas and (may_cross or not self._topology.crosses_regions(gpus))

    def _roles(self, base: Role, offloaded: Collection[ModelRole], on_host: bool) -> dict[ModelRole, Role]:
        """With the degrees of `base`, and no micro-batches yet, unless they are pinned."""
        roles, bare = {}, Role(Batching())._replace(**{key: getattr(base, key) for key in _DEGREES})
        for task in self._trainings:
            name = ROLE_OF[task]
            role = bare._replace(
                offloads_weights=name in offloaded,
                offloads_optimizer=name in offloaded,
                optimizer_on_cpu=on_host and self._megatron,
                weights_on_cpu=on_host and not self._megatron,
            )
            roles[name] = role._replace(layers=self._layers(task, role))._replace(**self._pins.get(name, {}))
        if "reference" in self._tasks.values():  # which FSDP always streams from the host
            roles["reference"] = bare._replace(
                layers=roles["actor"].layers,
                fused_logits=roles["actor"].fused_logits,
                offloads_weights=self._megatron and "reference" in offloaded,
                weights_on_cpu=not self._megatron,
            )._replace(**self._pins.get("reference", {}))
        return roles

    def _layers(self, task: Task, role: Role) -> tuple[int, ...]:
        if not role.layers or self._degrees_are_pinned:
            return role.layers
        cost = self._costs[task]
        even = split_evenly(cost.model.layers, role.pipeline)
        own = self._arranged(task, role._replace(layers=even, recompute=True))
        limit = self._evaluator.memory_limit
        return even if self._even else balanced_layers(cost, own.config, self._hardware_of(own), limit)

    def _fit(self, roles: dict[ModelRole, Role]) -> TunedRoles:
        """Its score has no traffic between replicas."""
        self._budget.check()
        kept = {name: self._resident_bytes(name, role) for name, role in roles.items()}
        resident, passes = sum(kept.values(), np.zeros(len(self._ranks))), []
        by_sequences = self._padded or any(
            batching.sequences for role in roles.values() for batching in (role.training, role.scoring)
        )
        for task, name in self._tasks.items():
            if task == "critic_value" and roles[name].training.tokens:  # verl has one budget for both passes
                roles[name] = roles[name]._replace(scoring=roles[name].training)
            # A pass counts its own model's state. One that only scores may count the weights twice.
            beside = resident if task in TRAINER_OF else resident - kept[name]
            ways = [roles[name]]
            if task in TRAINING_TASKS and "recompute" not in self._pins.get(name, {}):
                ways.append(roles[name]._replace(recompute=True))
            tried = (self._batched(task, way, beside, by_sequences) for way in ways)
            passes.append(min(tried, key=lambda own: own.score))
            roles[name] = passes[-1].role
        if not any(roles["actor"].scoring):  # verl wants one even for a pass that it skips
            roles["actor"] = roles["actor"]._replace(scoring=roles["actor"].training)
        return TunedRoles((max(p.score[0] for p in passes), sum(p.score[1] for p in passes)), roles, resident)

    def _resident_bytes(self, name: ModelRole, role: Role) -> Floats:
        """What a model leaves on each rank while others run."""
        own = self._arranged(next(task for task in self._tasks if self._tasks[task] == name), role)
        stages = np.array([(memory.weights, memory.state) for memory in own.cost.stage_memory(own.config)])
        weights, state = np.repeat(stages, len(self._ranks) // len(stages), axis=0).T
        weights, optimizer = (weights, 0.0) if name == "reference" else verl_state(own.cost, weights, state)
        kept: Floats = weights * (not role.offloads_weights) + optimizer * (not role.offloads_optimizer)
        return kept

    def _batched(self, task: Task, role: Role, beside: Floats, by_sequences: bool) -> _ScoredRole:
        """Micro-batches grow for as long as that helps."""
        cost, best = self._costs[task], None
        memory, taken = (each.reshape(role.pipeline, -1) for each in (self._memory, self._reserve + beside))
        given = role.training if (trains := cost.kind == "train") else role.scoring
        for batching in [given] if any(given) else self._batchings(cost, role, by_sequences):
            tried = role._replace(training=batching) if trains else role._replace(scoring=batching)
            own = self._arranged(task, tried)
            held = _at_longest(own.cost) if role.padded else own.cost
            needs = np.array([[sum(stage)] for stage in held.stage_memory(own.config)])
            seconds = cost.replica_seconds(own.config, self._hardware_of(own), own.largest_share)
            utilization = float(((taken + needs) / memory).max())
            found = _ScoredRole((self._evaluator.violation(utilization), seconds), tried)
            if best and found.score >= best.score:
                break
            best = found
        assert best
        return best

    def _batchings(self, cost: TaskCost, role: Role, by_sequences: bool) -> Iterator[Batching]:
        """From the least that verl takes. In tokens, or `by_sequences` where other passes are."""
        share = max(1, cost.sequences // cost.updates // (len(self._ranks) // role.replica_gpus))
        for doubling in (2**power for power in count()):
            tokens = math.ceil(cost.longest / role.sequence) * doubling
            if doubling > 1 and (tokens > _AMPLE_TOKENS or (by_sequences and share % doubling)):
                return
            yield Batching(sequences=doubling) if by_sequences else Batching(tokens=tokens)

    def _arranged(self, task: Task, role: Role) -> Arrangement:
        return arrange_role(self._costs[task], role, self._ranks, self._megatron)

    def _hardware_of(self, own: Arrangement) -> Hardware:
        if (key := (own.config.stage_sizes, own.config.lockstep)) not in self._hardware:
            self._hardware[key] = find_hardware(self._topology, own.gpus, *key)
        return self._hardware[key]
