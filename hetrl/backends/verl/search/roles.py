"""The quickest degrees and micro-batches for the models on the trainer's pool."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from hetrl.backends.verl.arranging import ROLE_OF, Arrangement, Ranks, arrange_role
from hetrl.backends.verl.gpu_rules import before_ampere
from hetrl.backends.verl.launch import Batching, ModelRole, Role, logit_copies
from hetrl.cost.block import replica_seconds
from hetrl.cost.caching import remembered
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Evaluator, Score, misfit
from hetrl.cost.memory import stage_memory
from hetrl.cost.residency import TRAINER_OF, verl_state
from hetrl.cost.shape import Seats, find_seats
from hetrl.cost.topology import Floats
from hetrl.cost.work import Work
from hetrl.solver.layers import balanced_layers, even_layers
from hetrl.spec.plan_checks import legal_tensor_parallel
from hetrl.spec.workload import TRAINING_TASKS, Task

Pins = Mapping[str, Mapping[str, Any]]
"""What a typed plan or a launch has settled: fields of a `Role` or a `Server`, by the name of each."""

_CUT = ("tensor", "layers", "sequence", "expert", "shard")
_MOST_STAGES, _MOST_TENSOR, _MOST_SEQUENCE = 16, 16, 32
_AMPLE_TOKENS = 32768  # on one GPU; a larger micro-batch is no quicker
_SHORT_TOKENS = 2048  # no sequence is cut into smaller parts than this


class Fitted(NamedTuple):
    """The actor, its reference and the critic, with every choice made."""

    score: Score
    roles: dict[ModelRole, Role]
    resident: Floats  # bytes on each rank while other tasks run


class _Pass(NamedTuple):
    fullness: float
    seconds: float
    role: Role

    @property
    def score(self) -> Score:
        return misfit(self.fullness), self.seconds


def degrees(trained: Sequence[Work], gpus: int, megatron: bool) -> Iterator[Role]:
    """Every cut of so many GPUs whose replicas divide an update. All of the models have the same one."""
    sequences, longest = trained[0].sequences // trained[0].updates, trained[0].longest
    models, divisors = [work.model for work in trained], _divisors(gpus, _MOST_SEQUENCE)
    splits = [n for n in divisors if all(legal_tensor_parallel(model, n) for model in models)]
    if not megatron:
        yield from (Role(Batching(), sequence=n) for n in splits if sequences % (gpus // n) == 0)
        return
    rings = [n for n in divisors if n == 1 or longest >= n * _SHORT_TOKENS]
    depths = _divisors(gpus, min(_MOST_STAGES, *(model.layers for model in models)))
    for tensor, ring, depth in product((n for n in splits if n <= _MOST_TENSOR), rings, depths):
        replicas, rest = divmod(gpus, tensor * ring * depth)
        if not rest and sequences % replicas == 0:
            # With a ring, Megatron would divide the experts over that first, which a plan cannot say.
            common = math.gcd(replicas, *(model.experts or 1 for model in models)) if ring == 1 else 1
            layers = (1,) * depth if depth > 1 else ()
            for expert in _divisors(common, common):
                yield Role(Batching(), tensor=tensor, layers=layers, sequence=ring, expert=expert)


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


@remembered(64)
def _at_longest(work: Work) -> Work:
    return work.with_tokens(work.longest)


class RoleFitter:
    def __init__(self, evaluator: Evaluator, ranks: Ranks, pins: Pins, even: bool) -> None:
        """With `even`, stages have as many layers as each other whatever their GPUs."""
        self._works, self._topology, self._ranks = evaluator.works, evaluator.topology, ranks
        self._pins, self._even, self._megatron = pins, even, evaluator.workload.engine == "verl-megatron"
        self._memory, self._reserve = self._topology.memory[list(ranks)], self._topology.reserve[list(ranks)]
        self._tasks = [task for task in ROLE_OF if task in self._works]  # each model's training comes first
        self._trainings = [task for task in self._tasks if task in TRAINING_TASKS]
        self._seats: dict[tuple[tuple[int, ...], int], Seats] = {}
        self._cut_is_pinned = "tensor" in pins.get("actor", {})
        if not self._megatron:
            temperature = (evaluator.workload.training or {}).get("temperature")
            self._pins = {
                **pins,
                "actor": {"logit_copies": logit_copies(temperature), **pins.get("actor", {})},
            }
        if not self._megatron and before_ampere(self._topology, ranks):
            plain = {"flash_attention": False, "padded": True, "logit_copies": None}
            self._pins = {name: {**pins.get(name, {}), **plain} for name in ROLE_OF.values()}
        self._padded = any(own.get("padded") for own in self._pins.values())

    def best(self, offloaded: Collection[ModelRole]) -> Fitted | None:
        """The host does the optimizer's work only where nothing else fits."""
        best = self._best(offloaded, on_host=False)
        if best and best.score[0] and (last_resort := self._best(offloaded, on_host=True)):
            return last_resort if last_resort.score[0] < best.score[0] else best
        return best

    def _best(self, offloaded: Collection[ModelRole], on_host: bool) -> Fitted | None:
        """A replica's own time is quick to find, and leaves few cuts to be costed with their traffic."""
        roughs, best = [self._fit(self._roles(cut, offloaded, on_host)) for cut in self._cuts()], None
        for rough in sorted(roughs, key=lambda fitted: fitted.score):
            if best and rough.score >= best.score:
                break
            seconds = (
                self._arranged(t, rough.roles[ROLE_OF[t]]).layout(self._topology).seconds for t in self._tasks
            )
            whole = rough._replace(score=(rough.score[0], sum(seconds)))
            best = whole if not best or whole.score < best.score else best
        return best

    def _cuts(self) -> Iterator[Role]:
        """FSDP shards over the whole pool, or over a few GPUs with copies beyond them."""
        gpus, nodes = len(self._ranks), self._topology.node_of[list(self._ranks)]
        node, trained = int((nodes == nodes[0]).sum()), [self._works[task] for task in self._trainings]
        pinned = [Role(Batching())._replace(**self._pins["actor"])] if self._cut_is_pinned else None
        legal = (
            cut for cut in degrees(trained, gpus, self._megatron) if cut.sequence == 1 or not self._padded
        )
        sequence = self._pins.get("actor", {}).get("sequence")
        for cut in pinned or (cut for cut in legal if sequence in (None, cut.sequence)):
            yield cut
            for shard in (
                () if self._megatron else sorted({cut.sequence, node // 2, node, 2 * node, 4 * node})
            ):
                if 1 < shard < gpus and gpus % shard == shard % cut.sequence == 0:
                    yield cut._replace(shard=shard)

    def _roles(self, cut: Role, offloaded: Collection[ModelRole], on_host: bool) -> dict[ModelRole, Role]:
        """With no micro-batches yet, unless they are pinned."""
        roles, bare = {}, Role(Batching())._replace(**{key: getattr(cut, key) for key in _CUT})
        for task in self._trainings:
            name = ROLE_OF[task]
            role = bare._replace(
                offloads_weights=name in offloaded,
                offloads_optimizer=name in offloaded,
                optimizer_on_cpu=on_host and self._megatron,
                weights_on_cpu=on_host and not self._megatron,
            )
            roles[name] = role._replace(layers=self._layers(task, role))._replace(**self._pins.get(name, {}))
        if "reference" in self._works:  # which FSDP always streams from the host
            roles["reference"] = bare._replace(
                layers=roles["actor"].layers,
                fused_logits=roles["actor"].fused_logits,
                offloads_weights=self._megatron and "reference" in offloaded,
                weights_on_cpu=not self._megatron,
            )._replace(**self._pins.get("reference", {}))
        return roles

    def _layers(self, task: Task, role: Role) -> tuple[int, ...]:
        if not role.layers or self._cut_is_pinned:
            return role.layers
        work = self._works[task]
        even = even_layers(work.model.layers, role.pipeline)
        own = self._arranged(task, role._replace(layers=even, recompute=True))
        return (
            even if self._even else balanced_layers(work, own.shape, self._seats_of(own), SAFE_MEMORY_SHARE)
        )

    def _fit(self, roles: dict[ModelRole, Role]) -> Fitted:
        """Its score has no traffic between replicas."""
        kept = {name: self._kept(name, role) for name, role in roles.items()}
        resident, passes = sum(kept.values(), np.zeros(len(self._ranks))), []
        counted = self._padded or any(
            batching.sequences for role in roles.values() for batching in (role.training, role.scoring)
        )
        for task in self._tasks:
            name = ROLE_OF[task]
            if (
                task == "critic_value" and roles[name].training.tokens
            ):  # verl has one budget for its two passes
                roles[name] = roles[name]._replace(scoring=roles[name].training)
            # A pass counts its own model's state. One that only scores may count the weights twice.
            beside = resident if task in TRAINER_OF else resident - kept[name]
            ways = [roles[name]]
            if task in TRAINING_TASKS and "recompute" not in self._pins.get(name, {}):
                ways.append(roles[name]._replace(recompute=True))
            passes.append(
                min((self._batched(task, way, beside, counted) for way in ways), key=lambda p: p.score)
            )
            roles[name] = passes[-1].role
        if not any(roles["actor"].scoring):  # verl wants one even for a pass that it skips
            roles["actor"] = roles["actor"]._replace(scoring=roles["actor"].training)
        return Fitted((max(p.score[0] for p in passes), sum(p.seconds for p in passes)), roles, resident)

    def _kept(self, name: ModelRole, role: Role) -> Floats:
        """What a model leaves on each rank while others run."""
        own = self._arranged(next(task for task in self._tasks if ROLE_OF[task] == name), role)
        stages = np.array([(memory.weights, memory.state) for memory in stage_memory(own.work, own.shape)])
        weights, state = np.repeat(stages, len(self._ranks) // len(stages), axis=0).T
        weights, optimizer = (weights, 0.0) if name == "reference" else verl_state(own.work, weights, state)
        kept: Floats = weights * (not role.offloads_weights) + optimizer * (not role.offloads_optimizer)
        return kept

    def _batched(self, task: Task, role: Role, beside: Floats, counted: bool) -> _Pass:
        """Micro-batches grow for as long as that helps."""
        work, best = self._works[task], None
        memory, taken = (each.reshape(role.pipeline, -1) for each in (self._memory, self._reserve + beside))
        given = role.training if work.kind == "train" else role.scoring
        for batching in [given] if any(given) else self._ladder(work, role, counted):
            tried = (
                role._replace(training=batching) if work.kind == "train" else role._replace(scoring=batching)
            )
            own = self._arranged(task, tried)
            held = _at_longest(own.work) if role.padded else own.work
            needs = np.array([[sum(stage)] for stage in stage_memory(held, own.shape)])
            seconds = replica_seconds(work, own.shape, self._seats_of(own), own.largest_share)
            found = _Pass(float(((taken + needs) / memory).max()), seconds, tried)
            if best and found.score >= best.score:
                break
            best = found
        assert best
        return best

    def _ladder(self, work: Work, role: Role, counted: bool) -> Iterator[Batching]:
        """From the least that verl takes. In tokens, unless other passes are `counted` in sequences."""
        share = max(1, work.sequences // work.updates // (len(self._ranks) // role.replica_gpus))
        for doubling in (2**power for power in count()):
            tokens = math.ceil(work.longest / role.sequence) * doubling
            if doubling > 1 and (tokens > _AMPLE_TOKENS or (counted and share % doubling)):
                return
            yield Batching(sequences=doubling) if counted else Batching(tokens=tokens)

    def _arranged(self, task: Task, role: Role) -> Arrangement:
        return arrange_role(self._works[task], role, self._ranks, self._megatron)

    def _seats_of(self, own: Arrangement) -> Seats:
        if (key := (own.shape.widths, own.shape.lockstep)) not in self._seats:
            self._seats[key] = find_seats(self._topology, own.gpus, *key)
        return self._seats[key]
