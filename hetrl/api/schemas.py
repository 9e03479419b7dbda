"""The bodies of requests and responses, from which FastAPI builds the OpenAPI description."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from hetrl.api import limits
from hetrl.errors import InputError
from hetrl.solver.goal import Objective
from hetrl.solver.problem import SolverName
from hetrl.spec.base import Spec
from hetrl.spec.cluster import Cluster
from hetrl.spec.comparison import Comparison
from hetrl.spec.engines import Engine
from hetrl.spec.explanation import Explanation
from hetrl.spec.fields import Items, Name, number, one_of, whole
from hetrl.spec.limits import SPEC_SIZE
from hetrl.spec.plan import Plan
from hetrl.spec.tree import json_tree
from hetrl.spec.wording import show
from hetrl.spec.workload import Workload

JobKind = Literal["plan", "comparison", "explanation"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
RunState = Literal["pending", "running", "cancelling", "succeeded", "failed", "cancelled"]
_Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


def _check_inline(spec: object) -> object:
    if not isinstance(spec, dict):
        raise InputError(f"is {show(spec)}; give its keys as an object, since a request cannot name a file")
    return json_tree(spec, SPEC_SIZE.values)


def _number(low: float, high: float) -> tuple[object, ...]:
    """`Field` puts the bounds in the schema, and the validator words the errors as a spec's."""
    return Field(ge=low, le=high), number(low, high)


def _integer(low: int, high: int) -> tuple[object, ...]:
    return Field(ge=low, le=high), whole(low, high)


_Cluster = Annotated[Cluster, BeforeValidator(_check_inline)]
_Hint = Annotated[float, *_number(0, 1e12)] | None
_Shape = str | dict[str, Any] | None
_Steps = Annotated[int, *_integer(1, 10**9)] | None


class SearchLimits(Spec):
    time_limit_seconds: Annotated[float, *_number(0.001, limits.SEARCH_SECONDS)] | None = None
    evaluations: Annotated[int, *_integer(1, 10**12)] | None = None


class _SolverLimits(SearchLimits):
    seed: Annotated[int, whole(-(2**63), 2**64)] = 0
    gap: Annotated[float, *_number(0, 0.99)] = 0.01


class PlanRequest(_SolverLimits):
    """Holds arguments of `hetrl.plan`, under the same names. It has either `workload` or `verl`."""

    cluster: _Cluster
    workload: Annotated[Workload, BeforeValidator(_check_inline)] | None = None
    verl: str | None = Field(None, description="The text of a script that starts verl, or its overrides")
    name: Name | None = Field(None, description="For the lists of plans and jobs")
    solver: Annotated[SolverName, one_of(SolverName)] = "hybrid"
    engine: Annotated[Engine, one_of(Engine)] | None = None
    objective: Annotated[Objective, one_of(Objective)] = "time"
    max_step_seconds: Annotated[float, *_number(1e-9, 1e12)] | None = None
    model: _Shape = Field(None, description="This and the rest go with `verl`")
    reward_model: _Shape = None
    mean_prompt: _Hint = None
    mean_response: _Hint = None
    mean_turns: _Hint = None
    tool_seconds: _Hint = None
    max_tool_seconds: _Hint = None
    tool_tokens: _Hint = None
    oversampling: _Hint = None
    reward_tokens: _Hint = None
    reward_seconds: _Hint = None
    image_tokens: _Hint = None


class PlanComparisonRequest(_SolverLimits):
    """For the job and the objective of a stored plan, which is itself one of the rows."""

    plan_id: Name


class ExplanationRequest(SearchLimits):
    plan_id: Name


class ImportRequest(Spec):
    """Holds options of `hetrl profile --from`, under the same names."""

    text: str = Field(description="What nvidia-smi, rocm-smi, Slurm, kubectl, Ray or a network test printed")
    into: _Cluster | None = None
    node: Name | None = None
    region: Name | None = None
    link: tuple[Name, Name] | None = None
    gpu: Items[Name] = ()


class ResumeRequest(Spec):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a body whose model is built late

    steps: _Steps = Field(None, description="In all. Default: as before.")


class RunRequest(Spec):
    model_config = ConfigDict(defer_build=False)

    plan_id: Name = Field(examples=["5f0c1e9a7b2d4c86a3e1f4b7d9026c58"])
    ray_cluster: Name | None = Field(None, description="A name in the configuration. Default: its only one.")
    steps: _Steps = None


def _require_every_key(schema: dict[str, Any]) -> None:
    schema["required"] = list(schema["properties"])


class _Response(BaseModel):
    """Every key is sent, even if it is null."""

    model_config = ConfigDict(json_schema_extra=_require_every_key, defer_build=True)


class Problem(BaseModel):
    """A problem document of RFC 9457."""

    type: str
    title: str
    status: int
    detail: str = Field(description="The whole message")
    field: str = Field("", description="Where bad input is, as in cluster.nodes[0].gpus")


class Health(_Response):
    status: Literal["ok"] = "ok"


class PlanSummary(_Response):
    id: str
    created_at: _Timestamp
    name: str
    cluster_name: str | None
    gpus: int = Field(description="In the cluster")
    gpus_used: int
    actor: str
    algorithm: str
    engine: str
    solver: str | None
    objective: str
    step_seconds: float = Field(description="Predicted")
    price_per_step: float | None
    fits: str


class SearchProgress(_Response):
    phase: str
    evaluations: int
    step_seconds: float | None = Field(description="The best prediction so far")
    price_per_step: float | None = Field(None, description="The lowest so far, if the search is for that")


class JobSummary(_Response):
    id: str
    kind: JobKind
    name: str | None = None
    about_plan_id: str | None = Field(None, description="The stored plan that it compares or explains")
    state: JobState = "queued"
    created_at: _Timestamp
    finished_at: _Timestamp | None = None
    progress: SearchProgress | None = None
    plan_id: str | None = None
    problem: Problem | None = Field(None, description="Why it failed, or why its result is not stored yet")


class Job(JobSummary):
    result: Plan | Comparison | Explanation | None = Field(
        None, description="Once it has succeeded, unless deleted since"
    )


class ImportedCluster(_Response):
    cluster: Cluster
    yaml: str = Field(description="The same, as a file to edit")


class RunStep(_Response):
    """Measured. The torch engine adds every other figure of a line of metrics.jsonl."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    step: int = Field(ge=0, le=10**18)
    step_seconds: float
    reward: float | None = None
    task_seconds: dict[str, float] = Field(description="By task, or for verl by its own timers")


class Replan(_Response):
    after_step: int = Field(description="The last that the run had taken")
    reason: str
    plan_id: str | None = Field(description="Of the plan that it went on with, unless that could not be read")


class RunSummary(_Response):
    id: str
    plan_id: str
    ray_cluster: str
    ray_job_id: str
    folder: str = Field(description="On the cluster. It holds the checkpoints and the trained model.")
    state: RunState = "pending"
    detail: str | None = Field(
        None, description="What it waits for, why it failed, or why Ray is out of reach"
    )
    reachable: bool = Field(True, description="If not, the other keys may be out of date")
    created_at: _Timestamp
    finished_at: _Timestamp | None = None
    steps_done: int = 0
    steps_wanted: int | None = Field(description="None where the run goes through its data once")
    predicted_step_seconds: float | None = Field(description="Of the plan that it is on now")
    replans: list[Replan] = Field([], description="The latest, oldest first")
    model: str | None = Field(None, description="The trained model's folder, once it has succeeded")


class Run(RunSummary):
    steps: list[RunStep] = Field(description="The first 1,000 after `after_step`")
    logs: str = Field(description="The end of what the run has printed")


class PlanList(_Response):
    items: list[PlanSummary]
    next_cursor: str | None


class JobList(_Response):
    items: list[JobSummary]
    next_cursor: str | None


class RunList(_Response):
    items: list[RunSummary]
    next_cursor: str | None
