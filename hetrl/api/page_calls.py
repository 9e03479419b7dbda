"""What workers do for the web page. Each returns JSON."""

import json
from contextlib import suppress
from typing import Any, Literal

from hetrl import planner
from hetrl.api.problems import as_api_error
from hetrl.api.search_calls import validate_search
from hetrl.api.spec_lines import line_of
from hetrl.api.worker_calls import parse_plan, title
from hetrl.backends.registry import backend_of
from hetrl.errors import HetRLError, InputError
from hetrl.profiler.cluster_file import cluster_yaml
from hetrl.profiler.importers.importer import is_tool_output
from hetrl.report.html.document import comparison_view, explanation_view, plan_view
from hetrl.report.text import printable
from hetrl.solver.problem import SOLVERS
from hetrl.spec.cluster import Cluster
from hetrl.spec.document import parse_document
from hetrl.spec.explanation import Explanation
from hetrl.spec.limits import SPEC_SIZE
from hetrl.spec.load import load_cluster, load_comparison, load_workload, validated
from hetrl.spec.output import format_json
from hetrl.spec.plan import ANY_ENGINE, Plan
from hetrl.spec.wording import counted, show
from hetrl.spec.workload import Workload

SpecKind = Literal["cluster", "workload"]


def validate_spec(kind: SpecKind, text: bytes) -> str:
    """Return the spec and a summary of it, or else its first error.

    The spec is JSON inside a string, which the page sends on unread: JavaScript would round a seed.
    """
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
        problem["importable"] = kind == "cluster" and is_tool_output(text.decode(errors="replace"))
        return json.dumps({"spec": None, "summary": None, "problem": problem})
    return json.dumps({"spec": json.dumps(data), "summary": printable(summary), "problem": None})


def validate_request(body: bytes) -> str:
    """For the mistakes that show only once the specs and the choices are together."""
    try:
        return json.dumps({"name": validate_search("plan", body).name, "problem": None})
    except HetRLError as error:
        return json.dumps({"name": None, "problem": as_api_error(error).problem.model_dump()})


def render_plan(stored: bytes) -> bytes:
    plan = parse_plan(stored)
    facts = {"onVerl": backend_of(plan.workload).runs_on_verl, "hasLaunch": bool(plan.launch)}
    return json.dumps({"html": plan_view(planner.evaluate(plan)), "draft": _draft(plan), **facts}).encode()


def render_result(kind: str, stored: bytes, plan_id: str) -> str:
    """Of a comparison or an explanation, for the page of that plan."""
    if kind == "comparison":
        return json.dumps({"html": comparison_view(load_comparison(json.loads(stored)), plan_id)})
    return json.dumps({"html": explanation_view(validated(Explanation, json.loads(stored)))})


def _draft(plan: Plan) -> dict[str, Any]:
    """The question that a plan answers, as the page's form holds it."""
    search = plan.search
    engine = (search and search.engine) or plan.workload.engine
    draft: dict[str, Any] = {"cluster": cluster_yaml(plan.cluster)}
    if search:
        draft |= search.model_dump(
            include={"objective", "max_step_seconds", "time_limit_seconds"}, exclude_none=True
        )
        draft |= {"solver": search.solver} if search.solver in SOLVERS else {}
    if plan.launch:
        return draft | {
            "job": "verl",
            "verl": plan.launch.text,
            "engine": engine,
            **_hints(plan.workload, plan.launch.text),
        }
    workload = plan.to_dict()["workload"] | {"engine": engine}
    if engine == ANY_ENGINE:
        del workload["engine"]
    return draft | {"job": "workload", "workload": format_json(workload)}


def _hints(workload: Workload, text: str) -> dict[str, Any]:
    """What the launch does not say by itself."""
    from hetrl.backends.verl.reading import read_pasted
    from hetrl.backends.verl.text.hints import Hints

    def without(name: str) -> Workload | None:
        with suppress(InputError):
            return read_pasted(text, Hints(**hints | {name: None})).launch.workload
        return None

    hints = {name: value for name, value in _as_hints(workload).items() if value is not None}
    for name in list(hints):
        if (other := without(name)) and _as_hints(other)[name] == hints[name]:
            del hints[name]
    return {name: json.dumps(value) if isinstance(value, dict) else value for name, value in hints.items()}


def _as_hints(workload: Workload) -> dict[str, Any]:
    turns, waits = workload.turns, workload.tool_seconds
    alike = ("tool_tokens", "oversampling", "reward_tokens", "reward_seconds", "image_tokens")
    return {
        "model": workload.actor,
        "reward_model": workload.reward if "reward" in workload.models else None,
        "mean_prompt": workload.prompt.mean,
        "mean_response": workload.response.mean,
        "mean_turns": turns and turns.mean,
        "tool_seconds": waits and waits.mean,
        "max_tool_seconds": waits and waits.max,
        **{name: getattr(workload, name) for name in alike},
    }


def _cluster_summary(cluster: Cluster) -> str:
    machines = cluster.machines
    gpus, regions = sum(len(each.gpus) for each in machines), {each.region for each in machines}
    return f"{counted(gpus, 'GPU')} on {counted(len(machines), 'node')} in {counted(len(regions), 'region')}"


def _workload_summary(workload: Workload) -> str:
    sequences = counted(workload.prompts_per_step * workload.responses_per_prompt, "sequence")
    return f"{title(workload)}, {workload.mode}, {sequences} a step"
