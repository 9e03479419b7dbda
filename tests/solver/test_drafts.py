"""Drafts only rank plans, but they must follow the evaluator to do so."""

from collections import Counter
from pathlib import Path
from random import Random
from statistics import median

import pytest

import hetrl
from hetrl.solver.budget import Budget
from hetrl.solver.draft.costs import Costs
from hetrl.solver.draft.model import Model
from hetrl.solver.draft.moves import Moves
from hetrl.solver.draft.realising import candidate_of
from hetrl.solver.draft.shortlist import shortlist
from hetrl.solver.draft.survey import Survey
from hetrl.solver.job import read_job
from hetrl.solver.solve import Phases
from tests.cases import cluster, gpus_of, random_case, workload

PROFILES = Path(__file__).parents[2] / "profiles"


def drafts_of(nodes, job):
    phases = Phases(read_job(nodes, job), Budget(), seed=0)
    space = phases.space(phases.asynchronous)
    costs = Costs(space)
    model, moves = Model(space, costs), Moves(costs, Random(0), coarse=False)
    return model, moves, shortlist(Survey(costs), model, moves, tries=100, most=8)


@pytest.mark.parametrize(
    ("nodes", "job"),
    [
        ("multi-continent", "8b-ppo-async"),
        ("multi-country", "4b-grpo-sync"),
        ("single-region", "14b-ppo-sync"),
    ],
)
def test_a_drafts_step_is_near_the_evaluators(nodes, job):
    model, _, drafts = drafts_of(
        PROFILES / f"clusters/{nodes}.yaml", PROFILES / f"workloads/qwen3-{job}.yaml"
    )
    trials = {draft: model.space.evaluate(candidate_of(model, draft)) for draft in drafts}
    errors = [abs(model.fitness(draft) / trial.fitness[1] - 1) for draft, trial in trials.items() if trial]
    assert len(errors) >= 5
    assert median(errors) < 0.03


@pytest.mark.parametrize("seed", range(1, 7))
def test_no_move_makes_or_loses_a_gpu_and_tasks_that_are_apart_share_none(seed):
    model, moves, (draft, *_) = drafts_of(*random_case(seed))
    space = model.space
    for _ in range(300):
        other, gpus = moves.mutate(draft), Counter()
        for piece in (piece for team in other.teams for piece in team):
            assert piece.gpus > 0
            gpus[piece.gpu_class] += piece.gpus
        assert gpus == {index: gpu_class.size for index, gpu_class in enumerate(space.classes)}
        if model.fitness(other) < float("inf"):
            draft, candidate = other, candidate_of(model, other)
            held = [
                {(i, start + n) for i, start, count in own for n in range(count)}
                for own in space.extents(candidate)
            ]
            assert all(
                held[task].isdisjoint(held[rival])
                for task in candidate.stack
                for rival in candidate.rivals(task)
            )


def test_gpus_that_are_too_small_alone_generate_together():
    small = [(f"small{i}", 1, {"gpu": gpu}) for i, gpu in enumerate(("A10", "L4", "RTX4090"))]
    job = workload(actor="Qwen/Qwen3-14B", prompts_per_step=1024, response_tokens=64)
    plan = hetrl.plan(cluster(("large", 4), *small, memory_gib=80), job, evaluations=30)
    assert {"small0:0", "small1:0", "small2:0"} <= set(gpus_of(plan.tasks["rollout"]))


def test_with_a_tiny_batch_more_nodes_do_not_make_a_slower_plan():
    nodes, job = random_case(2034)
    nodes |= {"nodes": [node | {"region": "x"} for node in nodes["nodes"]], "links": []}
    whole, part = (
        hetrl.plan(nodes | {"nodes": own}, job, evaluations=20)
        for own in (nodes["nodes"], nodes["nodes"][1:2])
    )
    assert whole.estimate.step_seconds <= 1.05 * part.estimate.step_seconds
