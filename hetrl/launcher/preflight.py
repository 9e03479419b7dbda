"""Checks of every node, made before a GPU is reserved. Each failure names its node and a remedy."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetrl.backends.torch.engine.training_job import MODEL_OF, learners, node_of, planned_nodes
from hetrl.errors import InputError, RunError
from hetrl.launcher.claims import Claim
from hetrl.launcher.environment import forwarded_environment
from hetrl.launcher.node_check import NodeCheck, NodeFacts, Revisions, installed_versions, node_facts
from hetrl.spec.foreign import uneven_rollout_stages
from hetrl.spec.model_source import model_location
from hetrl.spec.plan import Plan
from hetrl.spec.workload import Task

VLLM_RELEASES = range(32, 37)  # as in the `vllm` extra

_ANSWER_SECONDS = 120
_INSTALL_VLLM = "install hetrl[run,vllm] there: in a clone, pip install '.[run,vllm]'"


def check_nodes(
    plan: Plan,
    claims: Sequence[Claim],
    output: Path,
    on_gpus: bool | None = None,
    revisions: Revisions | None = None,
    decoupled: bool = False,
) -> bool:
    """Raise `RunError` with all that is wrong. `on_gpus` is None where the nodes' drivers say so.

    Returns whether all see the run's folder. If rollout is `decoupled`, only those that must are asked.
    """
    asked = _needing_folder(plan) if decoupled else planned_nodes(plan)
    with ExitStack() as stack:
        remote: Any = ray.remote(NodeCheck)
        checks, environment = {}, forwarded_environment()
        for claim in claims:
            pinned = remote.options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(claim.node.id, soft=False)
            )
            checks[claim.name] = pinned.remote(environment)
            stack.callback(ray.kill, checks[claim.name])
        marker = stack.enter_context(_marker(output))
        calls = {
            name: check.facts.remote(
                Path(marker.name) if name in asked else None, _models(plan, name, revisions or {})
            )
            for name, check in checks.items()
        }
        facts: dict[str, NodeFacts] = {name: _answer(name, call) for name, call in calls.items()}
        problems = list(node_problems(plan, facts, output, on_gpus))
        addresses = {claim.name: (claim.node.address, facts[claim.name].port) for claim in claims}
        routes = {(a, b): checks[a].reaches.remote(addresses[b]) for a, b in route_pairs(plan, facts)}
        for (a, b), call in routes.items():
            if reason := _answer(a, call):
                remedy = "open all TCP ports between the nodes, since workers listen on any"
                problems.append(
                    f"{a}: it cannot reach {b} at {':'.join(map(str, addresses[b]))} ({reason}); {remedy}"
                )
    if problems:
        raise RunError("\n".join(problems))
    return all(own.sees_folder for own in facts.values())


def check_this_machine(plan: Plan, output: Path, on_gpus: bool) -> None:
    """Where it stands in for every node."""
    facts = {name: node_facts(True, _models(plan, name, {})) for name in planned_nodes(plan)}
    if problems := list(node_problems(plan, facts, output, on_gpus)):
        raise RunError("\n".join(problems))


def node_problems(
    plan: Plan, facts: Mapping[str, NodeFacts], output: Path, on_gpus: bool | None
) -> Iterator[str]:
    ours, generating = installed_versions(), _nodes_of(plan, "rollout")
    needing_folder = _needing_folder(plan)
    on_gpus = any(own.has_gpu_driver for own in facts.values()) if on_gpus is None else on_gpus
    for name, own in facts.items():
        for package in ("hetrl", "torch", "transformers"):
            if own.versions[package] != ours[package]:
                has = f"{package} {own.versions[package]}" if own.versions[package] else f"no {package}"
                yield f"{name}: it has {has}; install {ours[package]} there, as on this node"
        if name in needing_folder and not own.sees_folder:
            yield f"{name}: it cannot see {output.absolute()}; put -o on storage that all nodes share"
        problems = map(own.model_problems.get, _models(plan, name, {}))
        yield from (f"{name}: {problem}" for problem in problems if problem)
    if not on_gpus:
        return
    found = {name: facts[name].versions["vllm"] for name in facts if name in generating}
    first = next((name for name, version in found.items() if _is_supported(version)), None)
    for name, version in found.items():
        if not _is_supported(version):
            yield f"{name}: rollout needs vLLM, and it has {version or 'none'}; {_INSTALL_VLLM}"
        elif first and version != found[first]:
            yield f"{name}: it has vLLM {version}; install {found[first]} there, as on {first}"
    yield from (f"{problem}; plan again" for problem in uneven_rollout_stages(plan))


def route_pairs(plan: Plan, facts: Mapping[str, NodeFacts]) -> list[tuple[str, str]]:
    """Each way between every two fabrics, and between each node and the first of its own."""
    region_of = {node.name: node.region for node in plan.cluster.machines}
    firsts, pairs = dict[object, str](), []
    for name, own in facts.items():
        first = firsts.setdefault((region_of[name], own.rdma), name)
        pairs += [(first, name), (name, first)] * (name != first)
    return [*pairs, *permutations(firsts.values(), 2)]


def _is_supported(version: str | None) -> bool:
    return bool(version and version.startswith(tuple(f"0.{minor}." for minor in VLLM_RELEASES)))


def _nodes_of(plan: Plan, task: Task) -> set[str]:
    return {node_of(gpu) for replica in plan.tasks[task].replicas for gpu in replica.gpus}


def _needing_folder(plan: Plan) -> list[str]:
    """A rollout replica on one node does without. One on several meets there."""
    spans = [{node_of(gpu) for gpu in replica.gpus} for replica in plan.tasks["rollout"].replicas]
    return [
        *planned_nodes(plan, learners(plan).values()),
        *(name for own in spans if len(own) > 1 for name in own),
    ]


def _models(plan: Plan, node: str, revisions: Revisions) -> Revisions:
    """Those whose files the node reads. Rollout reads none."""
    tasks = (task for task in learners(plan) if node in _nodes_of(plan, task))
    sources = (getattr(plan.workload, MODEL_OF[task]) or plan.workload.actor for task in tasks)
    return {location: revisions.get(location) for location in map(model_location, sources) if location}


def _marker(output: Path) -> Any:
    """A file for the nodes to look for, where the run's folder is or will be."""
    folder = next(path for path in (output.absolute(), *output.absolute().parents) if path.is_dir())
    try:
        return tempfile.NamedTemporaryFile(prefix=".hetrl-", dir=folder)
    except OSError as error:
        raise InputError(f"{output} cannot be written ({error.strerror}); name another", "-o") from None


def _answer(name: str, call: Any) -> Any:
    try:
        return ray.get(call, timeout=_ANSWER_SECONDS)
    except RayError as error:
        reason = str(error).strip().splitlines()[-1]
        raise RunError(
            f"{name}: it could not be checked ({reason}); is hetrl[run] installed there?"
        ) from None
