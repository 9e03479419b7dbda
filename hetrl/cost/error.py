"""How far off an estimate is likely to be."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hetrl.cost.constants import UNCHECKED_ERROR, UNMODELLED_ERROR
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.fitted import ERRORS
from hetrl.spec.corrections import is_suspect
from hetrl.spec.foreign import needs
from hetrl.spec.layers import Attention

# What many published RL steps cover. Those on CDNA 3 are left out, since its software has changed so much.
_ARCHITECTURES = ("ampere", "hopper", "blackwell")
_PARAMETERS = (1e9, 1e11)
_MOST_GPUS = 256


class LikelyError(NamedTuple):
    """Two in three held-out measurements lay within `base` of their prediction."""

    base: float
    calibrated: bool
    widenings: dict[str, float]  # by what the plan has that those measurements did not

    @property
    def total(self) -> float:
        return math.hypot(self.base, *self.widenings.values())

    def __str__(self) -> str:
        known = "runs after calibration" if self.calibrated else "RL steps"
        widened = f", widened for {', '.join(self.widenings)}" if self.widenings else ""
        return f"Likely error {self.total:.0%}: {self.base:.0%} on published {known}{widened}."


def likely_error(evaluator: Evaluator, step: EvaluatedPlan) -> LikelyError:
    measured = evaluator.topology.cluster.task_factors
    calibrated = all(
        set(layout.gpu_types) <= set(measured.get(task, ())) for task, layout in step.layouts.items()
    )
    widenings = dict(_unlike_placements(step))
    if any(is_suspect(factor) for factors in measured.values() for factor in factors.values()):
        widenings["a very large correction"] = ERRORS["whole_steps"]
    models = evaluator.workload.models.values()
    unmodelled = [
        *(evaluator.workload.unmodelled or ()),
        *(part for own in models for part in own.unmodelled),
    ]
    widenings |= dict.fromkeys(unmodelled, UNMODELLED_ERROR)
    if not calibrated:
        widenings |= dict.fromkeys(_unlike_jobs(evaluator, step), UNCHECKED_ERROR)
    return LikelyError(ERRORS["calibrated" if calibrated else "whole_steps"], calibrated, widenings)


def _unlike_placements(step: EvaluatedPlan) -> Iterator[tuple[str, float]]:
    layouts = step.layouts.values()
    if len({name for layout in layouts for name in layout.gpu_types}) > 1:
        yield "mixed GPUs", ERRORS["mixed"]
    if len({region for layout in layouts for region in layout.regions}) > 1:
        yield "several regions", UNCHECKED_ERROR
    if any(b.config.uses_host for layout in layouts for b in layout.groups):
        yield "work on the host", UNCHECKED_ERROR
    if max(layout.mask.bit_count() for layout in layouts) > _MOST_GPUS:
        yield "scale", UNCHECKED_ERROR
    if (step.layouts["rollout"].groups[0].config.expert_parallel) > 1:
        yield "expert-parallel rollout", UNCHECKED_ERROR


def _unlike_jobs(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[str]:
    """What a calibration would have measured."""
    used = {name for layout in step.layouts.values() for name in layout.gpu_types}
    gpus = {gpu for machine in evaluator.topology.machines for gpu in machine.gpus}
    if any(gpu.name in used and gpu.architecture not in _ARCHITECTURES for gpu in gpus):
        yield "unmeasured GPUs"
    actor = evaluator.costs["rollout"].model
    if not _PARAMETERS[0] <= actor.parameters <= _PARAMETERS[1]:
        yield "the model's size"
    if any(type(mixer) is not Attention for mixer in actor.mixers):
        yield "the model's kind of attention"
    yield from needs(evaluator.workload).values()
    if evaluator.software.unmeasured:
        yield f"the {evaluator.software.unmeasured} engine"
