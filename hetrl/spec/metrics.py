"""A line of a run's `metrics.jsonl`. Every time in it is measured."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from hetrl.errors import InputError
from hetrl.spec.fields import read_version
from hetrl.spec.plan import TaskPlan
from hetrl.spec.text_files import detect_encoding
from hetrl.spec.wording import unreadable, within
from hetrl.spec.workload import Task

RUN_FILE, METRICS_FILE, PLAN_FILE = "run.json", "metrics.jsonl", "applied-plan.json"
KEPT_CHECKPOINTS = 2
STEP_MARK = "hetrl-step: "  # before a record in a run's output, where the service cannot see its folder
EVENT_MARK = "hetrl-event: "


class StepRecord(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    step: int
    reward: float
    step_seconds: float
    policy_loss: float
    kl: float | None = None
    value_loss: float | None = None
    actor_gradient_norm: float
    critic_gradient_norm: float | None = None
    prompt_tokens_mean: float
    prompt_tokens_max: int
    response_tokens_mean: float
    response_tokens_max: int
    rollout_weights_step: int
    staleness_max: int | None = None
    task_seconds: dict[Task, float]
    weight_move_seconds: float
    weight_bytes: int | None = None
    peak_memory_gib: dict[str, float] | None = None
    warm_up: bool
    device: str
    precision: str
    placement: str


class RunEvent(BaseModel):
    """What else the service must hear from a run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    kind: Literal["waiting", "started", "replanned"]
    text: str = ""
    plan: str | None = None  # the new one, as JSON


def placement_digest(tasks: Mapping[Task, TaskPlan]) -> str:
    """A digest that identifies a plan's tasks. It must stay the same in later versions."""
    later = {"replicas": {"__all__": {"max_tokens"}}}  # which `evaluate` adds to an earlier version's plan
    choices = {
        name: task.model_dump(mode="json", exclude=later, exclude_none=True) for name, task in tasks.items()
    }
    if tasks["rollout"].weight_sync == "full":  # as it does this
        del choices["rollout"]["weight_sync"]
    return hashlib.sha256(json.dumps(choices, sort_keys=True).encode()).hexdigest()[:12]


def read_record(path: Path) -> dict[str, object]:
    """Read a JSON object that a run wrote, and check its format version."""
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(str(path), error, "a run's folder") from None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError("is not as the run wrote it; restore it from a copy", source=str(path))
    with within("format_version", source=str(path)):
        read_version(record.get("format_version"))
    return record


def read_metrics(folder: Path) -> Iterator[StepRecord]:
    """Yield a run's step records, skipping a last line that was cut off."""
    path = folder / METRICS_FILE
    try:
        data = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise unreadable(str(path), error, "a run's folder") from None
    lines = data.decode(detect_encoding(data), "replace").split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield StepRecord.model_validate_json(line)
        except ValidationError:
            if number < len(lines):
                raise InputError("is not a step's record; remove it", f"line {number}", str(path)) from None
