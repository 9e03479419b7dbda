"""What workers do with documents. These come and go as bytes, so the server never builds a large one.

Nothing in a document can make a worker read a file or reach the hub.
"""

import hashlib
import json
import uuid
from typing import Any, NamedTuple

from hetrl import exporter, planner
from hetrl.api import limits
from hetrl.api.logs import timestamp
from hetrl.api.schemas import ImportRequest, PlanSummary
from hetrl.profiler.cluster_file import cluster_data, cluster_yaml
from hetrl.profiler.importers.importer import ImportOptions, import_text
from hetrl.report.html.document import report
from hetrl.spec.document import parse_document
from hetrl.spec.fields import read_table
from hetrl.spec.limits import PLAN_SIZE, Size
from hetrl.spec.load import load_plan, validated
from hetrl.spec.output import format_json
from hetrl.spec.plan import Plan
from hetrl.spec.wording import within
from hetrl.spec.workload import Workload


class StoredPlan(NamedTuple):
    summary: PlanSummary
    document: bytes


def evaluate(body: bytes) -> bytes:
    return planner.evaluate(parse_plan(body)).to_json().encode()


def render_report(stored: bytes) -> bytes:
    """The estimate is made afresh, since the plan may be from an earlier release."""
    return report(planner.evaluate(parse_plan(stored))).encode()


def export(stored: bytes, target: str | None, launcher: str) -> exporter.Exported:
    plan = parse_plan(stored)
    choices = exporter.read_choices(plan, target, launcher)
    with within(source="plan"):
        return exporter.exported(plan, *choices, stem=str(plan.id)[:8], folders=())


def import_cluster(body: bytes) -> str:
    request = validated(ImportRequest, parse_object(body, limits.REQUEST_SIZE))
    options = ImportOptions(request.node, request.region, request.link, request.gpu)
    cluster = import_text(request.text, options, request.into)
    return format_json({"cluster": cluster_data(cluster), "yaml": cluster_yaml(cluster)})


def parse_plan(body: bytes) -> Plan:
    return load_plan(parse_object(body, PLAN_SIZE), allow_files=False)


def parse_object(body: bytes, limit: Size) -> dict[str, Any]:
    return read_table(parse_document(body, "", limit=limit))


def fingerprint(request: object) -> str:
    """The hash that is stored with an Idempotency-Key. It ignores whitespace and the order of keys."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def title(workload: Workload) -> str:
    return f"{workload.algorithm.upper()} on {workload.models['rollout'].title}"


def to_store(plan: Plan, name: str) -> StoredPlan:
    """Of an evaluated plan, which gets a new id."""
    assert plan.estimate
    summary = PlanSummary(
        id=uuid.uuid4().hex,
        created_at=timestamp(),
        name=name,
        cluster_name=plan.cluster.name,
        gpus=sum(len(machine.gpus) for machine in plan.cluster.machines),
        gpus_used=len(plan.estimate.peak_memory_gib),
        actor=plan.workload.models["rollout"].title,
        algorithm=plan.workload.algorithm,
        engine=plan.workload.engine,
        solver=plan.search.solver if plan.search else None,
        objective=plan.search.objective if plan.search else "time",
        step_seconds=plan.estimate.step_seconds,
        price_per_step=plan.estimate.price_per_step,
        fits=plan.estimate.fits,
    )
    return StoredPlan(summary, plan.model_copy(update={"id": summary.id}).to_json().encode())
