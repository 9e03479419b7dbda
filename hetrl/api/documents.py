"""What the service answers with, other than plans and comparisons. Times are in UTC, as in RFC 3339."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from hetrl.spec.comparison import Comparison
from hetrl.spec.plan import Plan

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
RunState = Literal["pending", "running", "cancelling", "succeeded", "failed", "cancelled"]
_Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class _Document(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True, defer_build=True)


class Problem(BaseModel):
    """A problem document of RFC 9457."""

    type: str
    title: str
    status: int
    detail: str = Field(description="The whole message")
    field: str = Field("", description="Where bad input is, as in cluster.nodes[0].gpus")


class PlanSummary(_Document):
    id: str
    created_at: _Time
    cluster_name: str | None
    gpus: int = Field(description="In the cluster")
    actor: str
    algorithm: str
    engine: str
    solver: str | None
    step_seconds: float = Field(description="Predicted")
    fits: str


class SearchProgress(_Document):
    phase: str
    evaluations: int
    step_seconds: float | None = Field(description="The best prediction so far")


class Job(_Document):
    id: str
    kind: Literal["plan", "comparison"]
    state: JobState = "queued"
    created_at: _Time
    finished_at: _Time | None = None
    progress: SearchProgress | None = None
    plan_id: str | None = None
    problem: Problem | None = Field(None, description="Why it failed, or why its result is not stored yet")
    result: Plan | Comparison | None = Field(None, description="Once it has succeeded, unless deleted since")


class RunStep(_Document):
    """Measured. The torch engine adds every other figure of a line of metrics.jsonl."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    step: int = Field(ge=0, le=10**18)
    step_seconds: float
    reward: float | None = None
    task_seconds: dict[str, float] = Field(description="By task, or for verl by its own timers")


class RunSummary(_Document):
    id: str
    plan_id: str
    ray_cluster: str
    ray_job_id: str
    folder: str = Field(description="On the cluster. It holds the checkpoints and the trained model.")
    state: RunState = "pending"
    detail: str | None = Field(None, description="Why it failed, or why its state may be out of date")
    created_at: _Time
    finished_at: _Time | None = None
    steps_done: int = 0
    steps_wanted: int | None = Field(description="None where the run goes through its data once")


class Run(RunSummary):
    steps: list[RunStep] = Field(description="The first 1,000 after `after_step`")
    logs: str = Field(description="The end of what the run has printed")


class PlanList(_Document):
    items: list[PlanSummary]
    next_cursor: str | None


class RunList(_Document):
    items: list[RunSummary]
    next_cursor: str | None
