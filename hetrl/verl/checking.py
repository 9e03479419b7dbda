"""A launch that a user already has: whether it starts, whether each phase fits, and how long a step takes."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.fullest import Fullest, fullest_during
from hetrl.cost.reading import read_step
from hetrl.cost.topology import can_run
from hetrl.errors import InputError, NoFitError
from hetrl.profiler.log_file import read_lines
from hetrl.solver.outcome import Limits
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import CHECK, Plan, Search
from hetrl.spec.wording import within
from hetrl.spec.workload import Task
from hetrl.verl import keys
from hetrl.verl.arranging import ORDER, arrange, ranks_of, starved_rollout, tasks_of
from hetrl.verl.launch import Launch
from hetrl.verl.placement import VARIABLE, Placement, decode
from hetrl.verl.pools import place
from hetrl.verl.reading import Reading, read_launch
from hetrl.verl.remedies import remedies
from hetrl.verl.search.dispatch import Report, best_seconds

_UNPINNED = "verl's own pools are taken to be on the cluster's first nodes, though Ray may choose others."
_EXPORTED = re.compile(rf"(?:{VARIABLE}\W+|\A\s*)(v\d+\.[\w-]*)", re.ASCII)


class Verdict(NamedTuple):
    """Of a launch that starts."""

    plan: Plan
    phases: Mapping[Task, Fullest]  # in verl's order


def check(
    cluster: Cluster,
    path: str,
    means: tuple[float | None, float | None],
    placement: Placement | None,
    progress: Report = None,
) -> Verdict:
    """`means` are of prompts and of responses. Raises `NoFitError` if it would not start."""
    began, reading = time.monotonic(), read_launch(path, *means)
    launch = reading.launch
    if not any(
        can_run(gpu, launch.workload.precision) for machine in cluster.machines for gpu in machine.gpus
    ):
        remedy = f"set {keys.ROLLOUT}.dtype and the dtype of each model's engine to float16"
        raise NoFitError(
            f"this launch will not start\n  it is in bf16, which none of these GPUs has; {remedy}"
        )
    evaluator = Evaluator(cluster, launch.workload)
    with within(source=path):
        placement = placement or _pinned(reading.settings)
    assumed = [_UNPINNED] * (not placement and len(evaluator.topology.machines) > 1)
    placement = _started(evaluator, reading, placement)
    tasks = tasks_of(evaluator, arrange(evaluator, launch, ranks_of(evaluator.topology, placement)))
    step = read_step(evaluator, tasks)
    phases = {task: fullest_during(evaluator.topology, step, task) for task in ORDER if task in tasks}
    figures = estimate(evaluator, step)
    warnings = [
        *figures.warnings,
        *_other_overflows(phases, step),
        *remedies(evaluator, launch, placement, step, reading.settings),
    ]
    notes = {
        "warnings": (*warnings, *_understated(launch), *reading.warnings),
        "assumptions": (*reading.assumptions, *assumed, *figures.assumptions),
    }
    alternatives = {}
    with suppress(InputError, KeyboardInterrupt):  # its verdict stands without one
        if not launch.roles["actor"].lora:  # which the search would not keep
            alternatives["verl"] = best_seconds(evaluator, "verl", Limits(None, None, 0), progress)
    search = Search(
        solver=CHECK, seed=0, seconds=time.monotonic() - began, evaluations=1, alternatives=alternatives
    )
    with within(source=path):
        plan = Plan(
            cluster=cluster,
            workload=launch.workload,
            tasks=tasks,
            estimate=figures.model_copy(update=notes),
            search=search,
        )
    return Verdict(plan, phases)


def _started(evaluator: Evaluator, reading: Reading, placement: Placement | None) -> Placement:
    launch, broken = reading.launch, list(reading.broken)
    try:
        placement = placement or place(launch.pools, evaluator.topology.cluster, launch.workload.precision)
        broken += _misplaced(evaluator, launch, placement)
        broken = broken or list(starved_rollout(evaluator, launch, ranks_of(evaluator.topology, placement)))
    except NoFitError as error:
        broken.append(str(error))
    if broken or not placement:
        raise NoFitError("\n  ".join(["this launch will not start", *broken, *reading.warnings]))
    return placement


def read_placement(path: str) -> Placement:
    """From what `hetrl export` printed, in either form."""
    with within(source=path):
        if not (found := _EXPORTED.search("".join(read_lines(path, "hetrl export")))):
            raise InputError(f"has no {VARIABLE}; give what `hetrl export` printed")
        return decode(found[1])


def _pinned(settings: Mapping[str, object]) -> Placement | None:
    texts = [str(value) for key, value in settings.items() if key.endswith(f".{VARIABLE}")]
    return decode(texts[0]) if texts else None


def _misplaced(evaluator: Evaluator, launch: Launch, placement: Placement) -> Iterator[str]:
    """The pinning would stop the job."""
    for name in dict.fromkeys([*launch.pools, *placement]):
        asked = list(launch.pools.get(name, (0, 0)))
        groups = placement.get(name, ())
        placed = [len(groups), max((len(group.gpus) for group in groups), default=0)]
        if asked != placed or len({len(group.gpus) for group in groups}) > 1:
            shapes = "{} x {} GPUs in the launch, and {} x {} in the placement".format(*asked, *placed)
            yield f"the {name} pool is {shapes}; export the plan again, or leave the placement out"
        gpus = (f"{group.node}:{gpu}" for group in groups for gpu in group.gpus)
        if absent := next((gpu for gpu in gpus if gpu not in evaluator.topology.index), None):
            yield f"the placement has {absent}, which this cluster lacks or cannot use; plan again for it"


def _understated(launch: Launch) -> Iterator[str]:
    for name, role in launch.roles.items():
        if not launch.megatron and role.shard and 1 < role.shard < role.sequence:
            times = f"{role.sequence / role.shard:g} times"
            yield f"The {name}'s fsdp_size is under its Ulysses size: its state is {times} that counted."


def _other_overflows(phases: Mapping[Task, Fullest], step: Step) -> Iterator[str]:
    """The estimate names the worst."""
    for phase in phases.values():
        if 1 < phase.needed / phase.available < step.fullness * (1 - 1e-9):
            yield f"Also, {phase}."
