"""The choices of a programme, and the pairs of them, that may still be part of a better plan."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, combinations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.topology import Floats, Ints
from hetrl.solver.ilp.tables import ColumnTables, OptionArrays, Pairs
from hetrl.spec.workload import TRAINING_TASKS


class ColumnPool:
    """Each choice is a set of options. It is split only once a solution has chosen it."""

    def __init__(self, tables: ColumnTables, sets: Sequence[Ints], pairs: Sequence[Pairs]) -> None:
        self.tables, self.sets, self.pairs = tables, sets, pairs

    @classmethod
    def of(cls, tables: ColumnTables) -> Self:
        """Options that give the same tasks the same GPUs are one choice. Pairs have no times yet."""
        sets, users = tables.grouped_by_gpus(), tables.space.evaluator.weight_users
        if not sets:
            return cls(tables, [], [])
        has = dict(zip(tables.tasks, map(np.flatnonzero, tables.merged(sets).seconds.T), strict=True))
        tasks = [*((trainer, user) for trainer in users for user in users[trainer]), *combinations(users, 2)]
        pairs = [Pairs(a, b, has[a], has[b], np.zeros((len(has[a]), len(has[b])))) for a, b in tasks]
        return cls(tables, sets, pairs)

    @cached_property
    def choices(self) -> OptionArrays:
        return self.tables.merged(self.sets)

    @property
    def size(self) -> int:
        return len(self.sets) + sum(int(np.isfinite(own.table).sum()) for own in self.pairs)

    def filtered(self, kept: NDArray[np.bool_], tables: Sequence[Floats]) -> "ColumnPool":
        """With new tables, and the choices that are kept and have a partner in each."""
        pairs = [own._replace(table=new) for own, new in zip(self.pairs, tables, strict=True)]
        count = math.inf
        while count > (count := int(kept.sum())):
            for own in pairs:
                allowed = np.isfinite(own.table) & kept[own.lefts, None] & kept[own.rights]
                kept[own.lefts] &= allowed.any(axis=1)
                kept[own.rights] &= allowed.any(axis=0)
                kept &= allowed.any()
        choices = np.flatnonzero(kept)
        return self._copied([self.sets[choice] for choice in choices.tolist()], pairs, choices)

    def split(self, firsts: set[int]) -> "ColumnPool":
        """With a choice for each option of the sets that begin with one of `firsts`."""
        parts = [np.split(own, len(own)) if own[0] in firsts else [own] for own in self.sets]
        sources = np.repeat(np.arange(len(parts)), np.array(list(map(len, parts)), np.intp))
        return self._copied(list(chain(*parts)), self.pairs, sources)

    def pruned_by_horizon(self, horizon: float, with_syncs: bool) -> "ColumnPool":
        """Without the pairs that take too long by themselves."""
        if not self.sets:
            return self
        seconds = horizon - self.tables.space.evaluator.other_seconds
        tables = [self._pair_seconds(own, seconds, with_syncs) for own in self.pairs]
        return self.filtered(self.choices.seconds.max(axis=1) <= seconds, tables)

    def _pair_seconds(self, pairs: Pairs, most: float, with_syncs: bool) -> Floats:
        """Two tasks take turns if they do so in every plan, or if they share a GPU."""
        tables, choices, space = self.tables, self.choices, self.tables.space
        lefts, rights = choices.seconds[pairs.lefts], choices.seconds[pairs.rights]
        a, b = map(tables.tasks.index, pairs[:2])
        meet = (choices.uses[pairs.lefts] > 0).astype(np.float32) @ (choices.uses[pairs.rights] > 0).T > 0
        both_train = pairs.right in TRAINING_TASKS
        in_turn = meet | space.take_turns(pairs.left, pairs.right)
        times = lefts[:, a, None], rights[:, b]
        span = np.where(in_turn, np.add(*times), np.maximum(*times))
        allowed = np.isfinite(pairs.table) & (span <= most)
        if space.exclusive:  # a choice that has both tasks goes with itself alone
            apart = ~meet & (lefts[:, b, None] == 0) & (rights[:, a] == 0)
            allowed &= apart | (pairs.lefts[:, None] == pairs.rights)
        table = np.where(allowed, span if both_train else pairs.table, math.inf)
        if with_syncs and not both_train:
            table = tables.syncs(pairs._replace(table=table), self.sets, most + space.evaluator.other_seconds)
            table[span + table > most] = math.inf
        return table

    def _copied(self, sets: Sequence[Ints], pairs: Sequence[Pairs], sources: Ints) -> "ColumnPool":
        """Each new choice has the pairs of its source."""
        found = []
        for own in pairs:
            lefts, rights = (np.flatnonzero(np.isin(sources, side)) for side in (own.lefts, own.rights))
            places = map(np.searchsorted, (own.lefts, own.rights), (sources[lefts], sources[rights]))
            found.append(Pairs(own.left, own.right, lefts, rights, own.table[np.ix_(*places)]))
        return ColumnPool(self.tables, sets, found)
