"""What verl loads through VERL_USE_EXTERNAL_MODULES, in each of its processes. Importing it patches verl.

It may import only the standard library, Ray, verl, and the parts of HetRL that need no more than those.
"""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import ray
import verl
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetrl.errors import InputError, RunError
from hetrl.nodes.listing import await_nodes
from hetrl.nodes.matching import LiveNode
from hetrl.spec.wording import show
from hetrl.verl import VERSION
from hetrl.verl.hook import (
    LAUNCH_FOLDER_VARIABLE,
    MODULES_VARIABLE,
    RUN_ID_VARIABLE,
    WAIT_VARIABLE,
    merged,
    pinning_variables,
)
from hetrl.verl.placement import VARIABLE, Placement, decode
from hetrl.verl.placement_groups import GpuLocation, Reservation, current_gpu, reserve
from hetrl.verl.resource_pools import PoolAssigner, find_pool_nodes, queue_hosts

_PLANNED_GPU_VARIABLE = "HETRL_PLANNED_GPU"

_logger = logging.getLogger(__name__)
_logger.setLevel(logging.INFO)


def _check_version() -> None:
    if (found := getattr(verl, "__version__", "of no known version")) != VERSION:
        raise InputError(f"this is verl {found}, and pinning was tested only with {VERSION}; install that")


def _read_placement() -> Placement:
    if VARIABLE not in os.environ:
        raise InputError("is not set, so verl would run unpinned; take it from `hetrl export`", VARIABLE)
    return decode(os.environ[VARIABLE])


def _read_wait() -> float:
    text = os.environ.get(WAIT_VARIABLE, "60")
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InputError(f"expected a number of seconds, not {show(text)}", WAIT_VARIABLE)


_check_version()
_PLACEMENT, _WAIT_SECONDS = _read_placement(), _read_wait()
# An export's checkpoint folder has this in its name, which verl resolves once, in one process.
os.environ[RUN_ID_VARIABLE] = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
# verl makes all of a job's pools in one process.
_assigner = PoolAssigner(_PLACEMENT)
_reserved: Reservation = {}


@cache
def _nodes() -> dict[str, LiveNode]:
    """Find the nodes of all pools at once, since verl asks for some only after it has loaded the models."""
    return await_nodes(lambda nodes: find_pool_nodes(_PLACEMENT, nodes), _WAIT_SECONDS)


def _get_placement_groups(pool: Any, *_: Any, **__: Any) -> Any:
    if pool.pgs is None:
        groups = _assigner.assign(pool.name_prefix, pool.store)
        reservation = reserve(groups, _nodes(), pool.max_colocate_count)
        _reserved.update(reservation)
        pool.pgs = list(reservation)
        runs = (
            f"{own[0].node}:{','.join(rank_bundle.location.gpu for rank_bundle in own)}"
            for own in reservation.values()
        )
        _logger.info("HetRL pinned %s, in rank order, to %s", pool.name_prefix, " ".join(runs))
    return pool.pgs


def _start_in_planned_bundle(
    start: Callable[..., Any], worker: Any, placement_group: Any, placement_group_bundle_idx: int, **rest: Any
) -> Any:
    rank_bundle = _reserved[placement_group][placement_group_bundle_idx]
    worker._options["runtime_env"]["env_vars"][_PLANNED_GPU_VARIABLE] = json.dumps(
        [rank_bundle.node, *rank_bundle.location]
    )
    return start(worker, rank_bundle.held, rank_bundle.bundle, **rest)


def _check_planned_gpu(init: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """Check that a worker is on its planned GPU. Each checks itself, so no replica waits for another."""
    if _PLANNED_GPU_VARIABLE in os.environ:
        name, *rest = json.loads(os.environ[_PLANNED_GPU_VARIABLE])
        planned, actual = GpuLocation(*rest), current_gpu()
        if actual not in (planned, planned._replace(gpu="")):
            found = f"GPU {actual.gpu} of Ray's node {actual.node_id}"
            raise RunError(f"rank {os.environ['RANK']} belongs on {name}:{planned.gpu}, and is on {found}")
    init(*arguments, **keywords)


def _place_queue(spread: Callable[..., Any], units: int, required_node_resource: str | None = None) -> Any:
    if required_node_resource:  # the user has said where
        return spread(units, required_node_resource=required_node_resource)
    hosts = await_nodes(lambda nodes: queue_hosts(_PLACEMENT, nodes, units), _WAIT_SECONDS)
    return [NodeAffinitySchedulingStrategy(host.id, soft=False) for host in hosts]


def _propagate_variables(
    init: Callable[..., Any], *arguments: Any, runtime_env: Any = None, **keywords: Any
) -> Any:
    """Wrap `ray.init` to pass our variables to actors, which do not inherit the shell's."""
    # Ray refuses a variable that a submitted job has already.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    inherited = {name: os.environ[name] for name in (MODULES_VARIABLE, WAIT_VARIABLE) if name in os.environ}
    ours = merged(inherited, pinning_variables(_PLACEMENT))
    ours = {name: value for name, value in ours.items() if name not in job.get("env_vars", {})}
    given = dict(runtime_env or {})
    if VARIABLE in (given.get("env_vars") or {}):  # an export's overrides, whose paths start from here
        ours[LAUNCH_FOLDER_VARIABLE] = str(Path.cwd())
    given["env_vars"] = merged(ours, given.get("env_vars") or {})
    return init(*arguments, runtime_env=given, **keywords)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *values, **keywords: wrapper(original, *values, **keywords)))


def _patch() -> None:
    from verl.single_controller.ray import base

    base.ResourcePoolManager._check_resource_available = lambda _: _nodes()
    base.RayResourcePool.get_placement_groups = _get_placement_groups
    base.sort_placement_group_by_node_ip = list
    _wrap(base.RayClassWithInitArgs, "__call__", _start_in_planned_bundle)
    _wrap(base.Worker, "__init__", _check_planned_gpu)
    _wrap(ray, "init", _propagate_variables)
    with suppress(ImportError):  # only verl's V1 trainers need the queue
        from transfer_queue.storage.bootstrap import simple_storage_bootstrap

        _wrap(simple_storage_bootstrap, "get_node_round_robin_scheduling_strategies", _place_queue)


_patch()
