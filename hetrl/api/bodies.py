"""Reads request bodies: bounded in size, and with no way to name a file or reach the hub."""

from collections.abc import Callable
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from hetrl.errors import InputError
from hetrl.solver.ilp.settings import DEFAULT_SECONDS
from hetrl.spec.document import parse_document
from hetrl.spec.fields import read_number, read_table
from hetrl.spec.limits import MIB, PLAN_SIZE, SPEC_SIZE, Size
from hetrl.spec.load import load_cluster, load_plan, load_workload
from hetrl.spec.plan import Plan
from hetrl.spec.wording import field_path, nearest, show, within

REQUEST_SIZE = Size(2 * SPEC_SIZE.bytes, 2 * SPEC_SIZE.values)  # a cluster and a workload
MAX_SECONDS = 600

_SPECS: dict[str, Callable[[dict[str, Any]], object]] = {
    "cluster": load_cluster,
    "workload": lambda table: load_workload(table, allow_files=False),
}
REQUEST_KEYS = (*_SPECS, "solver", "time_limit_seconds", "seed", "evaluations", "gap")
GOAL_KEYS = ("objective", "max_step_seconds")  # a comparison has neither


async def read_body(request: Request, limit: Size) -> bytes:
    """Counts the bytes as they come, since a chunked body does not state its length."""
    too_large = HTTPException(413, f"the body is over the limit of {limit.bytes // MIB} MiB; send less")
    if int(request.headers.get("content-length", 0)) > limit.bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit.bytes:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "the body ended early") from None
    return bytes(body)


def parse_plan_request(body: bytes, compares: bool) -> dict[str, Any]:
    """The arguments of `hetrl.plan`, which checks the options itself."""
    table = read_table(parse_document(body, "", limit=REQUEST_SIZE))
    known = REQUEST_KEYS + (() if compares else GOAL_KEYS)
    for key in table:
        if key not in known:
            problem = f"unknown key; the nearest known one is {show(nearest(key, known))}"
            raise InputError(problem, field_path(key))
    arguments = {key: value for key, value in table.items() if value is not None}
    usual = DEFAULT_SECONDS if compares or arguments.get("solver") == "ilp" else MAX_SECONDS
    with within("time_limit_seconds"):
        seconds = read_number(arguments.get("time_limit_seconds", usual), 0.001, MAX_SECONDS)
    specs = {key: load(_inline(arguments, key)) for key, load in _SPECS.items()}
    return arguments | specs | {"time_limit_seconds": seconds}


def parse_plan(body: bytes) -> Plan:
    return load_plan(read_table(parse_document(body, "", limit=PLAN_SIZE)), allow_files=False)


def _inline(arguments: dict[str, Any], key: str) -> dict[str, Any]:
    if isinstance(spec := arguments.get(key), dict):
        return spec
    found = "missing" if spec is None else f"is {show(spec)}"
    raise InputError(f"{found}; give the {key}'s keys as an object, since a request cannot name a file", key)
