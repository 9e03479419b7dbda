"""Reads what a client sent, with no way to name a file or reach the hub."""

import hashlib
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from hetrl.api import limits
from hetrl.errors import InputError
from hetrl.solver.ilp.settings import DEFAULT_SECONDS
from hetrl.solver.job import check_prices, read_goal, read_job, read_limits
from hetrl.solver.solve import SOLVERS, Solver
from hetrl.spec.base import Spec
from hetrl.spec.document import parse_document
from hetrl.spec.fields import Name, read_choice, read_number, read_table, whole
from hetrl.spec.limits import PLAN_SIZE
from hetrl.spec.load import load_cluster, load_plan, load_workload, validated
from hetrl.spec.plan import Plan
from hetrl.spec.wording import field_path, nearest, show, within

Kind = Literal["plan", "comparison"]

_SPECS: dict[str, Callable[[dict[str, Any]], object]] = {
    "cluster": load_cluster,
    "workload": lambda table: load_workload(table, allow_files=False),
}
REQUEST_KEYS = (*_SPECS, "solver", "time_limit_seconds", "seed", "evaluations", "gap")
GOAL_KEYS = ("objective", "max_step_seconds")  # a comparison has neither


class Checked(NamedTuple):
    fingerprint: str
    seconds: float  # that its searches may take in all


class RunRequest(Spec):
    plan_id: Name = Field(examples=["5f0c1e9a7b2d4c86a3e1f4b7d9026c58"])
    ray_cluster: Name | None = Field(None, description="A name in the configuration. Default: its only one.")
    steps: Annotated[int, Field(ge=1, le=10**9), whole(1, 10**9)] | None = None


def parse_search(kind: Kind, body: bytes) -> dict[str, Any]:
    """The arguments of `hetrl.plan` or `hetrl.compare`."""
    return _arguments(kind, _given(kind, body))


def check_search(kind: Kind, body: bytes) -> Checked:
    """Finds what mistakes a search would, so that a job is not accepted only to fail."""
    written = _given(kind, body)
    given = _arguments(kind, written)
    seconds = given["time_limit_seconds"]
    bounds = read_limits(seconds, given.get("evaluations"), given.get("seed", 0), given.get("gap", 0))
    solver, objective = given.get("solver", "hybrid"), given.get("objective", "time")
    goal = read_goal(bounds, solver, objective, given.get("max_step_seconds")).goal
    evaluator = read_job(given["cluster"], given["workload"])
    if goal.objective == "cost":
        check_prices(evaluator, given["cluster"])
    searches = 1 if kind == "plan" else len(SOLVERS) + 1
    return Checked(fingerprint([kind, written]), searches * seconds)


def parse_plan(body: bytes) -> Plan:
    return load_plan(read_table(parse_document(body, "", limit=PLAN_SIZE)), allow_files=False)


def parse_run_request(body: bytes) -> RunRequest:
    return validated(RunRequest, read_table(parse_document(body, "", limit=limits.RUN_REQUEST_SIZE)))


def fingerprint(request: object) -> str:
    """Stored beside an Idempotency-Key. The layout of the body and the order of its keys do not count."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def _given(kind: Kind, body: bytes) -> dict[str, Any]:
    table = read_table(parse_document(body, "", limit=limits.REQUEST_SIZE))
    known = REQUEST_KEYS + (GOAL_KEYS if kind == "plan" else ())
    for key in table:
        if key not in known:
            problem = f"unknown key; the nearest known one is {show(nearest(key, known))}"
            raise InputError(problem, field_path(key))
    return {key: value for key, value in table.items() if value is not None}


def _arguments(kind: Kind, given: dict[str, Any]) -> dict[str, Any]:
    with within("solver"):
        solver: Solver = read_choice(given.get("solver", "hybrid"), SOLVERS)
    usual = DEFAULT_SECONDS if kind == "comparison" or solver == "ilp" else limits.SEARCH_SECONDS
    with within("time_limit_seconds"):
        seconds = read_number(given.get("time_limit_seconds", usual), 0.001, limits.SEARCH_SECONDS)
    specs = {key: load(_inline(given, key)) for key, load in _SPECS.items()}
    arguments = given | specs | {"time_limit_seconds": seconds, "solver": solver}
    if kind == "comparison":  # which takes the same body as a plan, and runs every solver
        del arguments["solver"]
    return arguments


def _inline(given: dict[str, Any], key: str) -> dict[str, Any]:
    if isinstance(spec := given.get(key), dict):
        return spec
    found = "missing" if spec is None else f"is {show(spec)}"
    raise InputError(f"{found}; give the {key}'s keys as an object, since a request cannot name a file", key)
