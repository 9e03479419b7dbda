"""What workers do for the page. Each gives JSON.

A spec goes to the page as JSON inside a string, which it sends on unread: JavaScript would round a seed.
"""

import json
from typing import Literal

from hetrl import planner
from hetrl.api.page.lines import line_of
from hetrl.api.requests import parse_plan
from hetrl.errors import InputError
from hetrl.report.html.document import comparison_view, plan_view
from hetrl.report.text import printable
from hetrl.spec.cluster import Cluster
from hetrl.spec.document import parse_document
from hetrl.spec.limits import SPEC_SIZE
from hetrl.spec.load import load_cluster, load_comparison, load_workload
from hetrl.spec.output import format_json
from hetrl.spec.wording import counted, show
from hetrl.spec.workload import Workload

SpecKind = Literal["cluster", "workload"]


def read_spec(kind: SpecKind, text: bytes) -> str:
    """With a line that says how it was understood, or else its first mistake."""
    try:
        data = parse_document(text, "", limit=SPEC_SIZE)
        if not isinstance(data, dict):  # a loader would take a word for a file's name
            found = "is empty" if data is None else f"holds only {show(data)}"
            raise InputError(f"the {kind} {found}; paste its keys as YAML or JSON, or pick an example")
        if kind == "cluster":
            summary = _cluster_summary(load_cluster(data))
        else:
            summary = _workload_summary(load_workload(data, allow_files=False))
    except InputError as error:
        problem = {"detail": error.problem, "field": error.field, "line": line_of(text, error.field)}
        return json.dumps({"spec": None, "summary": None, "problem": problem})
    return json.dumps({"spec": json.dumps(data), "summary": printable(summary), "problem": None})


def find_line(text: bytes, field: str) -> str:
    return json.dumps({"line": line_of(text, field)})


def draw_plan(stored: bytes) -> bytes:
    """With a fresh estimate, since the plan may be from an earlier release."""
    plan = parse_plan(stored)
    written = plan.to_dict()
    specs = {kind: format_json(written[kind]) for kind in ("cluster", "workload")}
    return json.dumps({"html": plan_view(planner.evaluate(plan)), "specs": specs}).encode()


def draw_comparison(stored: bytes) -> str:
    return json.dumps({"html": comparison_view(load_comparison(json.loads(stored)))})


def _cluster_summary(cluster: Cluster) -> str:
    machines = cluster.machines
    gpus, regions = sum(len(each.gpus) for each in machines), {each.region for each in machines}
    return f"{counted(gpus, 'GPU')} on {counted(len(machines), 'node')} in {counted(len(regions), 'region')}"


def _workload_summary(workload: Workload) -> str:
    sequences = counted(workload.prompts_per_step * workload.responses_per_prompt, "sequence")
    actor = workload.models["rollout"].name
    return f"{workload.algorithm.upper()} on {actor}, {workload.mode}, {sequences} a step"
