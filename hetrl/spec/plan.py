"""A plan: who runs where, what that is predicted to take, and how it was found."""

from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from hetrl.spec.base import Spec
from hetrl.spec.cluster import Cluster
from hetrl.spec.fields import FORMAT_VERSION, Flag, Items, Table, Text, Version, number, one_of, whole
from hetrl.spec.limits import MAX_GPUS, MAX_SEQUENCES
from hetrl.spec.output import format_json, write_whole
from hetrl.spec.plan_checks import check_plan
from hetrl.spec.wording import counted
from hetrl.spec.workload import Task, Workload

Sharding = Literal["none", "optimizer", "full"]
WeightSync = Literal["full", "delta"]
Fits = Literal["yes", "marginal", "no"]
Limit = Literal["compute", "memory_bandwidth", "network", "longest_response", "tools"]

OTHER = "other"
"""The name of the transfer that stands for the rest of a step: a driver's work, or a reward function's."""
IN_TRANSIT = "weights in transit"
"""The name of the transfer that goes on beside the tasks, where rollout has no barrier."""
CHECK = "check"
"""In place of a solver, for a plan that was read from a launch of verl."""
ONE_TYPE = "one-type"
"""The baseline on one type of GPU in one region."""
ANY_ENGINE = "any"
"""What a search was asked for, where neither the workload nor the call named an engine."""
VERL_CHOICES = ("max_tokens", "fused_logits", "lora", "memory_share", "logit_copies", "weight_bits")

_Task = Annotated[Task, one_of(Task)]
_Count = Annotated[int, whole(1, MAX_SEQUENCES)]
_Index = Annotated[int, whole(0, 2**63)]
_Result = Annotated[float, number(-1e300, 1e300)]  # a record, which nothing is computed from


class Stage(Spec):
    """One pipeline stage. Its GPUs split its layers' tensors."""

    gpus: Items[Text] = Field(examples=[["node-a:0", "node-a:1"]])
    layers: _Count = Field(examples=[36])


class Replica(Spec):
    """One data-parallel copy of a task's model. `evaluate` picks the choices that are None."""

    sequences: _Count = Field(examples=[1024])
    tokens: Annotated[float, number(1, 1e21)] | None = None
    micro_batch: _Count | None = None
    # In a micro-batch, or in rollout's cache. So longer responses cost time, and no memory.
    max_tokens: Annotated[int, whole(1, 10**15)] | None = None
    recompute: Flag | None = None
    sharding: Annotated[Sharding, one_of(Sharding)] | None = None
    shard_group: _Index | None = None
    stages: Items[Stage] = Field(examples=[[{"gpus": ["node-a:0"], "layers": 36}]])

    @property
    def gpus(self) -> list[str]:
        return [gpu for stage in self.stages for gpu in stage.gpus]


class TaskPlan(Spec):
    """How one task runs. `evaluate` picks the choices that are None."""

    order: _Index | None = None
    offload: Flag | None = None
    optimizer_on_cpu: Flag | None = None
    weights_on_cpu: Flag | None = None
    sequence_parallel: Annotated[int, whole(1, MAX_GPUS)] | None = None
    expert_parallel: Annotated[int, whole(1, MAX_GPUS)] | None = None
    max_tokens: Annotated[int, whole(1, 10**12)] | None = None  # micro-batches are packed up to this many
    fused_logits: Flag | None = None
    lora: Flag | None = None
    memory_share: Annotated[float, number(0.001, 1)] | None = None  # of each GPU, that an engine takes
    logit_copies: Annotated[int, whole(1, 3)] | None = None  # that the loss holds at once
    weight_bits: Annotated[int, whole(4, 32)] | None = (
        None  # of an engine's layers, or of those under adapters
    )
    weight_sync: Annotated[WeightSync, one_of(WeightSync)] | None = None  # how rollout gets new weights
    replicas: Items[Replica]


class TaskEstimate(Spec):
    start_seconds: _Result
    seconds: _Result
    network_seconds: _Result | None = None  # of those, for which it waits on links between nodes


class Transfer(Spec):
    """Weights or sequences on their way between tasks."""

    name: Text
    start_seconds: _Result
    seconds: _Result


class LinkUse(Spec):
    """Of a link between regions. Gigabytes are of both directions, and the share is of the busier."""

    between: tuple[Text, Text]
    gb_per_step: _Result
    busy_share: _Result
    price_per_step: _Result | None = None


class Idle(Spec):
    nodes: Items[Text]
    reason: Text


class Estimate(Spec):
    """What the cost model predicts for a plan."""

    step_seconds: _Result
    likely_error: _Result | None = None
    tokens_per_second: _Result
    price_per_step: _Result | None = None
    fits: Annotated[Fits, one_of(Fits)]
    tasks: Table[_Task, TaskEstimate]
    transfers: Items[Transfer] = ()
    peak_memory_gib: Table[str, _Result]
    host_memory_gib: Table[str, _Result] = Field(default_factory=dict)
    links: Items[LinkUse] = ()
    limited_by: Annotated[Limit, one_of(Limit)] | None = None
    limits: Table[Annotated[Limit, one_of(Limit)], _Result] = Field(
        default_factory=dict
    )  # shares of the step
    idle: Items[Idle] = ()
    bottleneck: Text = ""
    warnings: Items[Text] = ()
    assumptions: Items[Text] = ()


class OneType(Spec):
    """More of the baseline of that name."""

    gpus: Text
    price_per_step: _Result | None = None


class Search(Spec):
    """How a plan was found."""

    solver: Text
    seed: Annotated[int, whole(-(2**128), 2**128)]
    seconds: _Result
    evaluations: _Index
    engine: Text | None = None  # as asked for
    time_limit_seconds: _Result | None = None
    objective: Text = "time"
    max_step_seconds: _Result | None = None
    status: Text = "feasible"
    lower_bound_seconds: _Result | None = None
    lower_bound_price: _Result | None = None
    floor_seconds: _Result | None = None
    gap: _Result | None = None
    wanted_gap: _Result | None = None
    bound_holds_for: Text | None = None
    job_digest: Text | None = None
    stopped: Text | None = None
    baselines: Table[str, _Result | None] = Field(default_factory=dict)
    one_type: OneType | None = None
    alternatives: Table[str, _Result | None] = Field(default_factory=dict)  # the best step found, by engine
    is_outdated: bool = False  # those three were costed for other specs, or by another cost model
    moved: Items[Text] = ()


class Change(Spec):
    """One override of a launch. None is an override that is not there."""

    key: str
    before: JsonValue = None
    after: JsonValue = None


class SavedLaunch(Spec):
    """The user's own launch of verl, and what the plan changes in it."""

    path: str
    text: str
    changes: Items[Change] = ()
    placement: str  # encoded, as the pinning reads it
    step_seconds: _Result | None = None  # predicted without the changes, if it starts and fits
    digest: str  # of the workload and the tasks that the changes were made for


Tasks = dict[Task, TaskPlan]


class Plan(Spec):
    """Stands alone: it opens and evaluates anywhere, offline."""

    format_version: Version = FORMAT_VERSION
    id: Text | None = None
    cluster: Cluster
    workload: Workload
    tasks: Table[_Task, TaskPlan]
    estimate: Estimate | None = None
    search: Search | None = None
    launch: SavedLaunch | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_plan(self)
        return self

    def __repr__(self) -> str:
        """Short enough for a notebook."""
        gpus = {gpu for task in self.tasks.values() for replica in task.replicas for gpu in replica.gpus}
        job = f"{self.workload.algorithm.upper()} of {self.workload.models['rollout'].title}"
        step = f", predicted step {self.estimate.step_seconds:.4g} s" if self.estimate else ""
        return f"<Plan: {job} on {counted(len(gpus), 'GPU')}, {self.workload.engine}{step}>"

    __str__ = __repr__

    @property
    def comparable_search(self) -> Search | None:
        """The search, while its other plans can be set beside this one's estimate."""
        return self.search if self.search and not self.search.is_outdated else None

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON values, without the choices that are unset."""
        data = self.model_dump(mode="json", exclude_none=True)
        for part in ("estimate", "search"):
            if part in data:  # here null is an answer, so it stays
                data[part] = getattr(self, part).model_dump(mode="json")
        return data

    def to_json(self) -> str:
        return format_json(self.to_dict())

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the plan whole, or leaves the file as it was."""
        write_whole(path, self.to_json() + "\n")
