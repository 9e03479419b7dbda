"""A workload's `constraints`, as the GPUs that each task may use and the rules that a plan can break."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np

from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.topology import Topology, bit_mask
from hetrl.errors import InputError
from hetrl.spec.gpu_types import GpuFinder
from hetrl.spec.wording import nearest, show
from hetrl.spec.workload import Constraints, Task, Workload

DEFAULT_MAX_STAGES = 8


def constraints_of(workload: Workload) -> Constraints:
    return workload.constraints or Constraints()


def allowed_gpus(evaluator: Evaluator) -> dict[Task, int]:
    """A mask for each task. A name that matches nothing adds no GPU and takes none away."""
    topology, rules = evaluator.topology, evaluator.constraints.tasks
    allowed = dict.fromkeys(evaluator.costs, (1 << len(topology.names)) - 1)
    for task in allowed.keys() & rules.keys():
        if (only := rules[task].only) is not None:
            allowed[task] = _union(topology, only)
        allowed[task] &= ~_union(topology, rules[task].never or ())
    return {task: mask & ~_too_fleeting(evaluator, task) for task, mask in allowed.items()}


def _too_fleeting(evaluator: Evaluator, task: Task) -> int:
    """Spot GPUs are for what can be lost. On HetRL's engine, frozen models are in the trainers' group."""
    is_frozen = task in ("reference", "reward") and not evaluator.software.native
    return 0 if task == "rollout" or is_frozen else evaluator.topology.spot_mask


def check_constraints(evaluator: Evaluator, gone: Collection[str] = ()) -> None:
    """Raises `InputError` for one that no plan can meet. Names in `gone` may have left the cluster."""
    topology, allowed = evaluator.topology, allowed_gpus(evaluator)
    if topology.spot_mask.bit_count() == len(topology.names):
        raise InputError("every node is `spot`, and training needs one that stays; unmark one")
    for task, rule in evaluator.constraints.tasks.items():
        field = f"constraints.tasks.{task}"
        if task not in allowed:
            raise InputError(f"the workload has no such task, only {', '.join(allowed)}; remove it", field)
        for key, names in (("only", rule.only), ("never", rule.never)):
            for name in names or ():
                if name not in gone and _gpus_named(topology, name) is None:
                    known = [
                        name for node in topology.cluster.nodes for name in (node.name, node.region) if name
                    ]
                    guess = nearest(name, [*known, *_gpu_types(topology)])
                    problem = f"{show(name)} is no node, GPU type or region of the cluster"
                    raise InputError(f"{problem}; the nearest is {show(guess)}", f"{field}.{key}")
        if not allowed[task]:
            usable = "that it can use" + ", which spot ones are not" * bool(_too_fleeting(evaluator, task))
            raise InputError(
                f"{describe(evaluator.workload, task)} leaves it no GPU {usable}; allow more", field
            )


def names_in(workload: Workload) -> set[str]:
    rules = constraints_of(workload).tasks.values()
    return {name for rule in rules for name in (*(rule.only or ()), *(rule.never or ()))}


def describe(workload: Workload, task: Task) -> str:
    rule = constraints_of(workload).tasks[task].model_dump(exclude_none=True)
    return " with ".join(f"`{key}: [{', '.join(names)}]`" for key, names in rule.items())


def broken_constraints(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[str]:
    """Of a plan that no solver made."""
    rules, allowed = evaluator.constraints, allowed_gpus(evaluator)
    for task, layout in step.layouts.items():
        if layout.mask & _too_fleeting(evaluator, task):
            yield f"{task} has spot GPUs, and to lose one would restart the run"
        elif layout.mask & ~allowed[task]:
            yield f"{task} has GPUs that {describe(evaluator.workload, task)} forbids"
        if layout.pp_size > (rules.max_pipeline_stages or layout.pp_size):
            yield f"{task} has {layout.pp_size} stages, over max_pipeline_stages: {rules.max_pipeline_stages}"
        if not rules.replicas_cross_regions and layout.crosses_regions:
            yield f"a replica of {task} crosses regions, and replicas_cross_regions is false"
    if step.violation > 1 and step.fits != "no":
        yield f"a GPU has less free than the memory_margin of {rules.memory_margin:g}"


def _union(topology: Topology, names: Collection[str]) -> int:
    mask = 0
    for name in names:
        mask |= _gpus_named(topology, name) or 0
    return mask


def _gpus_named(topology: Topology, name: str) -> int | None:
    """None if the cluster has nothing of that name. Nodes and regions come before GPU types."""
    cluster, wanted = topology.cluster, name.casefold()
    nodes = {
        own
        for node in cluster.nodes
        for own in node.names
        if wanted in (own.casefold(), node.name.casefold(), (node.region or "").casefold())
    }
    if nodes:
        chosen = np.array([machine.name in nodes for machine in topology.machines])[topology.node_of]
    elif types := _types_named(topology, name):
        chosen = np.array([each.gpu_type in types for each in topology.classes])[topology.class_of]
    else:
        return None
    return bit_mask(np.flatnonzero(chosen))


def _types_named(topology: Topology, name: str) -> set[str]:
    """A type in any spelling that the catalog knows; or a family, as `h100` is of H100-SXM and H100-PCIe."""
    family = re.compile(rf"{re.escape(name)}(?![a-z0-9])", re.IGNORECASE)
    types = set(filter(family.match, _gpu_types(topology)))
    with suppress(InputError):
        types |= {GpuFinder(topology.cluster.gpu_types).find(name).name} & _gpu_types(topology)
    return types


def _gpu_types(topology: Topology) -> set[str]:
    return {gpu.name for machine in topology.cluster.machines for gpu in machine.gpus}
