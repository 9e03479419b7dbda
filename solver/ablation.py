"""The hybrid search without each of its parts, at equal evaluations, and a plot of how each converges.

python solver/ablation.py [--jobs N] [--seeds N] [--every N] [--plot FILE]
"""

import argparse
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure

from hetrl.cost.block import Block
from hetrl.cost.layout import Share
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.candidate import Candidate
from hetrl.solver.draft.lanes import Draft, Scheme
from hetrl.solver.draft.model import Model, Outline
from hetrl.solver.draft.shortlist import CONTENDERS
from hetrl.solver.draft.survey import Survey
from hetrl.solver.halving import Arm
from hetrl.solver.job import read_job
from hetrl.solver.layers import even_layers
from hetrl.solver.shares import even_shares
from hetrl.solver.solve import Phases
from search_cases import FLEETS, Case, cases, read_known

EVALUATIONS = 500
_OUTLINE, _STEPS = Model.outline, Survey.steps


def _pull_all_alike(arms: Sequence[Arm], effort: float) -> None:
    rounds = max(1, math.ceil(math.log2(len(arms))))
    for _, arm in product(range(rounds), arms):
        arm.pull(effort / rounds / len(arms))


def _even_shares(blocks: Sequence[Block], sequences: int, may_drop: bool) -> list[Share]:
    return even_shares(blocks, sequences)


def _even_stages(
    total: int, seconds: list[float], head: float, caps: list[int]
) -> tuple[list[int], list[float]]:
    layers = list(even_layers(total, len(seconds)))
    times = [n * each * (1 if n <= cap else 1e6) for n, each, cap in zip(layers, seconds, caps, strict=True)]
    return list(map(min, layers, caps)), [*times[:-1], times[-1] + head]


def _nested(sets: Sequence[Any], meet: Callable[[Any, Any], Any]) -> bool:
    """Whether two of them overlap without being the same."""
    return any(one != other and meet(one, other) for one, other in product(sets, repeat=2))


def _outline_of_groups(model: Model, draft: Draft) -> Outline | None:
    return None if any(draft.barred) or _nested(draft.spans, int.__and__) else _OUTLINE(model, draft)


def _steps_of_groups(survey: Survey, model: Model, spans: Scheme) -> Any:
    return _STEPS(survey, model, spans) + (math.inf if _nested(spans, int.__and__) else 0)


def _in_groups(_: object, _candidate: Candidate, extents: Sequence[Sequence[tuple[int, int, int]]]) -> bool:
    gpus = [{(index, start + n) for index, start, count in own for n in range(count)} for own in extents]
    return all(gpus) and not _nested(gpus, set.intersection)


def _schemes_of_groups(space: Any) -> list[Scheme]:
    """Rollout, the actor's side and the critic's side each in any one lane."""
    sides = [
        0 if task == "rollout" else 2 if task.startswith(("critic", "reward")) else 1 for task in space.tasks
    ]
    return [tuple(lanes[side] for side in sides) for lanes in product((1,), (1, 2), (1, 2, 4))]


def _unchanged(_: object, trial: Any, *more: object) -> Any:
    return trial.candidate


VARIANTS: dict[str, dict[str, object]] = {
    "all parts": {},
    "no halving": {
        "draft.drafter.halve": _pull_all_alike,
        "draft.shortlist.CONTENDERS": CONTENDERS[:1] * len(CONTENDERS),
    },
    "no swaps": {
        "draft.moves.Moves._swap": lambda *_: None,
        "draft.moves.Moves._cross": lambda *_: None,
        "gpu_moves.GpuMoves.trade": lambda _, candidate, task: candidate,
        "gpu_moves.GpuMoves.rebalance": _unchanged,
        "style_moves.StyleMoves.swap_shards": _unchanged,
    },
    "no load balancing": {
        "builder.balanced_shares": _even_shares,
        "tuning.balanced_layers": lambda work, shape, seats, room: even_layers(work.model.layers, len(seats)),
        "draft.stages._balanced": _even_stages,
    },
    "no free overlap": {
        "draft.model.Model.outline": _outline_of_groups,
        "draft.survey.Survey.steps": _steps_of_groups,
        "draft.schemes._usual": _schemes_of_groups,
        "space.Space.contains": _in_groups,
    },
}


def convergence(variant: str, case: Case, seed: int) -> list[float]:
    """The best step after each evaluation, over the best known, in a search that may not stop early."""
    steps = [math.inf] * (EVALUATIONS + 1)

    def note(progress: Progress) -> None:
        steps[budget.by_phase["hybrid"]] = progress.step_seconds or math.inf

    budget = Budget(None, EVALUATIONS, note)
    with ExitStack() as stack:
        for name, stand_in in (VARIANTS[variant] | {"evolution._LEAST_PATIENCE": EVALUATIONS}).items():
            stack.enter_context(patch(f"hetrl.solver.{name}", stand_in))
        Phases(read_job(case.cluster, case.workload), budget, seed).brief(1.0)
    budget.report()
    return list(np.minimum.accumulate(steps) / read_known()[case.name].step_seconds - 1)


def plot(curves: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    for variant, runs in curves.items():
        axes.plot(range(1, EVALUATIONS + 1), 100 * runs.mean(axis=0)[1:], label=variant)
    axes.set(xscale="log", yscale="log", xlabel="Evaluations, after the drafts")
    axes.set(ylabel="Mean predicted step over the best known, %")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many searches to run at once")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--every", type=int, default=5, help="run one case in this many")
    parser.add_argument("--plot", type=Path, help="draw the curves in this file")
    options = parser.parse_args()
    chosen = [case for case in cases() if case.group not in FLEETS][:: options.every]
    runs = list(product(VARIANTS, chosen, range(options.seeds)))
    # A process for each, since the library's caches would outlive a variant.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        found = np.array(list(pool.map(convergence, *zip(*runs, strict=True))))
    curves = dict(zip(VARIANTS, np.split(found, len(VARIANTS)), strict=True))
    print(f"over the best known after {EVALUATIONS} evaluations, on {len(chosen)} cases")
    for variant, own in curves.items():
        print(f"{variant:20}mean {fmean(own[:, -1]):6.1%}  worst {own[:, -1].max():6.1%}")
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
