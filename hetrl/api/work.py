"""What workers are asked to do. Documents come and go as bytes, so the server never builds a large one."""

import uuid
from collections.abc import Callable
from typing import NamedTuple

from hetrl import comparer, planner
from hetrl.api.documents import PlanSummary
from hetrl.api.logs import timestamp
from hetrl.api.requests import Kind, parse_plan, parse_search
from hetrl.report.html.document import report
from hetrl.solver.budget import Progress
from hetrl.spec.plan import Plan


class Found(NamedTuple):
    document: bytes
    summary: PlanSummary | None = None  # of a plan


def search(kind: Kind, body: bytes, progress: Callable[[Progress], None]) -> Found:
    arguments = parse_search(kind, body)
    if kind == "comparison":
        return Found(comparer.compare(**arguments, progress=progress).to_json().encode())
    plan = planner.plan(**arguments, progress=progress).model_copy(update={"id": uuid.uuid4().hex})
    return Found(plan.to_json().encode(), _summary(plan))


def evaluate(body: bytes) -> bytes:
    return planner.evaluate(parse_plan(body)).to_json().encode()


def draw(stored: bytes) -> bytes:
    """With a fresh estimate, since the plan may be from an earlier release."""
    return report(planner.evaluate(parse_plan(stored))).encode()


def _summary(plan: Plan) -> PlanSummary:
    assert plan.id
    assert plan.estimate
    assert plan.search
    return PlanSummary(
        id=plan.id,
        created_at=timestamp(),
        cluster_name=plan.cluster.name,
        gpus=sum(len(machine.gpus) for machine in plan.cluster.machines),
        actor=plan.workload.models["rollout"].name,
        algorithm=plan.workload.algorithm,
        engine=plan.workload.engine,
        solver=plan.search.solver,
        step_seconds=plan.estimate.step_seconds,
        fits=plan.estimate.fits,
    )
