"""A launch that a user already has: whether it starts, whether each phase fits, and how long a step takes."""

import re
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hetrl.backends.verl import keys
from hetrl.backends.verl.arranging import ORDER, EvaluatedLaunch, evaluate_launch, ranks_of
from hetrl.backends.verl.gpu_rules import broken_gpu_rules
from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.pools import place
from hetrl.backends.verl.reading import ParsedLaunch
from hetrl.backends.verl.remedies import remedies
from hetrl.backends.verl.saving import saved_launch
from hetrl.backends.verl.software import verl_evaluator
from hetrl.backends.verl.text.hints import Hints
from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.peak_memory import MemoryPeak, highest_peak, peak_during
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.cost.topology import can_run
from hetrl.errors import InputError, NoFitError
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import CHECK, Plan, Search
from hetrl.spec.text_files import read_lines
from hetrl.spec.wording import within
from hetrl.spec.workload import Lengths, Task
from hetrl.verl.placement import VARIABLE, Placement, decode

_UNPINNED = "verl's own pools are taken to be on the cluster's first nodes, though Ray may choose others."
_EXPORTED = re.compile(rf"(?:{VARIABLE}\W+|\A\s*)(v\d+\.[\w-]*)", re.ASCII)
_LENGTH_STEPS = 256  # between nothing and the caps, in the search for the means that fit


class Verdict(NamedTuple):
    """Of a launch whose layout verl can take."""

    plan: Plan
    phases: Mapping[Task, MemoryPeak]  # in verl's order
    reading: ParsedLaunch  # with the lengths that the plan is for
    shortened: bool  # it fits only with means under their caps, and the plan is for the longest that do


def check(cluster: Cluster, reading: ParsedLaunch, hints: Hints) -> Verdict:
    """`hints` say which means were given. Raises `NoFitError` if its layout would not start."""
    began = time.monotonic()
    trial = at_caps = as_launched(checked_evaluator(cluster, reading), reading, explains=True)
    if trial.step.fits == "no":
        trial = _longest_that_fits(trial, hints) or trial
    evaluator, launch, placement, _ = trial
    tasks = trial.tasks()
    step = evaluate_tasks(evaluator, tasks)
    phases = {task: peak_during(evaluator.topology, step, task) for task in ORDER if task in tasks}
    figures, assumptions = estimate(evaluator, step), reading.notes.assumptions
    memory = [*figures.warnings, *_other_overflows(phases, step)]
    if trial is not at_caps:
        memory = [_only_if_shorter(trial, at_caps)]
        assumptions = [each for each in assumptions if not re.search("--mean-(prompt|response)", each)]
    warnings = *memory, *remedies(reading, at_caps), *_understated(launch), *reading.notes.warnings
    unpinned = not reading.placement and len(evaluator.topology.machines) > 1
    notes = {
        "warnings": tuple(dict.fromkeys(warnings)),
        "assumptions": (*assumptions, *[_UNPINNED] * unpinned, *figures.assumptions),
    }
    seconds = None if step.fits == "no" else step.seconds
    with within(source=reading.path):
        plan = Plan(
            cluster=cluster,
            workload=launch.workload,
            tasks=tasks,
            estimate=figures.model_copy(update=notes),
            search=Search(solver=CHECK, seed=0, seconds=time.monotonic() - began, evaluations=1),
            launch=None
            if reading.notes.refused
            else saved_launch(reading, {}, placement, launch.workload, tasks, seconds),
        )
    return Verdict(plan, phases, replace(reading, launch=launch), trial is not at_caps)


def checked_evaluator(cluster: Cluster, reading: ParsedLaunch) -> Evaluator:
    workload = reading.launch.workload
    if not any(can_run(gpu, workload.precision) for machine in cluster.machines for gpu in machine.gpus):
        remedy = f"set {keys.ROLLOUT}.dtype and the dtype of each model's engine to float16"
        raise not_starting(reading, [f"it is in bf16, which none of these GPUs has; {remedy}"])
    return verl_evaluator(cluster, workload)


def as_launched(evaluator: Evaluator, reading: ParsedLaunch, explains: bool = False) -> EvaluatedLaunch:
    """Raises `NoFitError` if its layout breaks a rule; with `explains`, `InputError` if that is in doubt."""
    launch, placement, broken = reading.launch, reading.placement, list(reading.notes.broken)
    try:
        placement = placement or place(launch.pools, evaluator.topology.cluster, launch.workload.precision)
        broken += _misplaced(evaluator, launch, placement)
        broken = broken or broken_gpu_rules(evaluator, launch, ranks_of(evaluator.topology, placement))
    except NoFitError as error:
        broken.append(str(error))
    if placement and not broken:
        return evaluate_launch(evaluator, launch, placement)
    if explains and (config := reading.settings.unread_config) and not reading.notes.refused:
        defaults = [f"{key}=" for key in reading.settings.defaulted]
        if all(any(key in problem.partition("; ")[0] for key in defaults) for problem in broken):
            doubt = (
                f"the {config} was not read, so give the sizes that it sets as overrides. By verl's defaults:"
            )
            raise InputError("\n  ".join([doubt, *broken]), source=reading.path)
    raise not_starting(reading, [*reading.notes.refused, *broken])


def not_starting(reading: ParsedLaunch, problems: Sequence[str]) -> NoFitError:
    return NoFitError("\n  ".join(["this launch will not start", *problems, *reading.notes.warnings]))


def read_placement(path: str) -> Placement:
    """From what `hetrl export` printed, in either form."""
    with within(source=path):
        if not (found := _EXPORTED.search("".join(read_lines(path, "hetrl export")))):
            raise InputError(f"has no {VARIABLE}; give what `hetrl export` printed")
        return decode(found[1])


def _longest_that_fits(at_caps: EvaluatedLaunch, hints: Hints) -> EvaluatedLaunch | None:
    """The means that were not given shrink together."""
    workload, cluster = at_caps.launch.workload, at_caps.evaluator.topology.cluster
    means = {"prompt_tokens": hints.mean_prompt, "response_tokens": hints.mean_response}
    caps = {name: getattr(workload, name).max for name, given in means.items() if given is None}

    def shortened(steps: int) -> EvaluatedLaunch:
        lengths = {
            name: Lengths(mean=max(1, cap * steps // _LENGTH_STEPS), max=cap) for name, cap in caps.items()
        }
        images = workload.image_tokens and min(
            workload.image_tokens, lengths.get("prompt_tokens", workload.prompt).mean
        )
        own = workload.model_copy(update={**lengths, "image_tokens": images})
        return evaluate_launch(
            verl_evaluator(cluster, own), at_caps.launch._replace(workload=own), at_caps.placement
        )

    if not caps or shortened(0).step.fits == "no":
        return None
    return shortened(
        bisect_left(range(_LENGTH_STEPS), True, lo=1, key=lambda n: shortened(n).step.fits == "no") - 1
    )


def _only_if_shorter(trial: EvaluatedLaunch, at_caps: EvaluatedLaunch) -> str:
    workload = trial.launch.workload
    return (
        f"It fits up to a mean prompt of {workload.prompt.mean:.0f} tokens with a mean response of "
        f"{workload.response.mean:.0f}, which the figures are for; give --mean-prompt and --mean-response. "
        f"If every sequence reached its cap, {highest_peak(at_caps.evaluator.topology, at_caps.step)}."
    )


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


def _other_overflows(phases: Mapping[Task, MemoryPeak], step: EvaluatedPlan) -> Iterator[str]:
    """The estimate names the worst."""
    for phase in phases.values():
        if 1 < phase.needed / phase.available < step.utilization * (1 - 1e-9):
            yield f"Also, {phase}."
