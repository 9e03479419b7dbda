"""Columns that no step within a horizon can have are dropped before the solver sees them."""

from collections.abc import Mapping, Sequence
from itertools import compress, groupby

import numpy as np

from hetrl.cost.evaluator import WEIGHT_USERS, Evaluator
from hetrl.cost.transfers import local_move_seconds
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.column import Column
from hetrl.solver.ilp.shortfalls import shortfalls
from hetrl.solver.ilp.timetable import around
from hetrl.spec.workload import Task

Columns = Mapping[Task, Sequence[Column]]


def in_time(evaluator: Evaluator, columns: Columns, horizon: float) -> dict[Task, list[Column]]:
    """Those that leave time for the tasks that must come before and after."""
    least = _least(columns)
    most = {task: horizon - around(evaluator, task, least) for task in columns}
    return {task: [c for c in own if c.like.seconds <= most[task]] for task, own in columns.items()}


def sieve(evaluator: Evaluator, columns: Columns, horizon: float, budget: Budget) -> Columns:
    """A trainer's layout and its user's must each also have a partner with which the weights move in time."""
    kept = in_time(evaluator, columns, horizon)
    for trainer, users in WEIGHT_USERS.items():
        for user in (user for user in users if user in kept and all(kept.values())):
            trainers, followers = _partnered(evaluator, trainer, user, kept, horizon, budget)
            kept = in_time(evaluator, kept | {trainer: trainers, user: followers}, horizon)
    return kept


def _least(columns: Columns) -> dict[Task, float]:
    return {task: min((column.like.seconds for column in own), default=0.0) for task, own in columns.items()}


def _partnered(
    evaluator: Evaluator, trainer: Task, user: Task, columns: Columns, horizon: float, budget: Budget
) -> tuple[list[Column], list[Column]]:
    topology, work, least = evaluator.topology, evaluator.works[trainer], _least(columns)
    alongside = user == "rollout" and evaluator.workload.mode == "async"
    first = least["rollout"] if user != "rollout" and evaluator.workload.mode == "sync" else 0.0
    between = around(evaluator, trainer, least | {user: 0.0}) if user == "rollout" else first

    followers = columns[user]
    seconds = np.array([column.like.seconds for column in followers])
    used, keys = np.array([(column.used, column.holdings.slice_key) for column in followers]).swapaxes(0, 1)
    # Few of them differ between nodes.
    by_copies = {column.like.copies.tobytes(): column.like for column in followers}
    place = {copies: index for index, copies in enumerate(by_copies)}
    spread = np.array([place[column.like.copies.tobytes()] for column in followers])
    wants = [(way, np.array(list(map(way.wanted, by_copies.values())))) for way in shortfalls(topology, work)]
    fixed = local_move_seconds(topology, work, 0.0)
    own_chain, trainers_chain = (around(evaluator, task, least) for task in (user, trainer))

    trainers, partnered = [], np.zeros(len(followers), dtype=bool)
    for _, alike in groupby(columns[trainer], key=lambda column: column.slices):
        budget.check_deadline()
        (example, *others) = alike
        moving = fixed * ((keys != example.holdings.slice_key) * used).any(axis=1)
        lacks = (way.seconds * np.maximum(0, wanted - way.held(example.like)) for way, wanted in wants)
        moving += np.max([np.zeros(len(place)), *(lack.max(axis=1).sum(axis=1) for lack in lacks)], axis=0)[
            spread
        ]
        shared = used @ example.used > 0
        in_turn = np.where(shared, seconds, 0) if alongside else seconds + between
        # The longest that the trainer may take with each of them.
        most = (horizon - moving - np.maximum(in_turn, trainers_chain)) * (
            seconds + own_chain + moving <= horizon
        )
        trainers += [column for column in (example, *others) if column.like.seconds <= most.max()]
        partnered |= most >= min(column.like.seconds for column in (example, *others))
    return trainers, list(compress(followers, partnered))
