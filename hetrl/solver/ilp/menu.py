"""The rows of a programme, and the pairs of them, that may still be part of a better plan."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, combinations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.topology import Floats, Ints
from hetrl.solver.ilp.tables import Pairs, Rows, Tables
from hetrl.spec.workload import TRAINING_TASKS


class Menu:
    """Each row is a set of options. It is split only once a solution has chosen it."""

    def __init__(self, tables: Tables, sets: Sequence[Ints], pairs: Sequence[Pairs]) -> None:
        self.tables, self.sets, self.pairs = tables, sets, pairs

    @classmethod
    def of(cls, tables: Tables) -> Self:
        """With a row for the options that give the same tasks the same GPUs, and no times for pairs yet."""
        sets, users = tables.alike(), tables.space.evaluator.weight_users
        if not sets:
            return cls(tables, [], [])
        has = dict(zip(tables.tasks, map(np.flatnonzero, tables.merged(sets).seconds.T), strict=True))
        tasks = [*((trainer, user) for trainer in users for user in users[trainer]), *combinations(users, 2)]
        pairs = [Pairs(a, b, has[a], has[b], np.zeros((len(has[a]), len(has[b])))) for a, b in tasks]
        return cls(tables, sets, pairs)

    @cached_property
    def rows(self) -> Rows:
        return self.tables.merged(self.sets)

    @property
    def size(self) -> int:
        return len(self.sets) + sum(int(np.isfinite(own.table).sum()) for own in self.pairs)

    def restricted(self, kept: NDArray[np.bool_], tables: Sequence[Floats]) -> "Menu":
        """With new tables, and the rows that are kept and have a partner in each."""
        pairs = [own._replace(table=new) for own, new in zip(self.pairs, tables, strict=True)]
        count = math.inf
        while count > (count := int(kept.sum())):
            for own in pairs:
                allowed = np.isfinite(own.table) & kept[own.firsts, None] & kept[own.seconds]
                kept[own.firsts] &= allowed.any(axis=1)
                kept[own.seconds] &= allowed.any(axis=0)
                kept &= allowed.any()
        rows = np.flatnonzero(kept)
        return self._copied([self.sets[row] for row in rows.tolist()], pairs, rows)

    def split(self, firsts: set[int]) -> "Menu":
        """With a row for each option of the sets that begin with one of `firsts`."""
        parts = [np.split(own, len(own)) if own[0] in firsts else [own] for own in self.sets]
        sources = np.repeat(np.arange(len(parts)), np.array(list(map(len, parts)), np.intp))
        return self._copied(list(chain(*parts)), self.pairs, sources)

    def within(self, horizon: float, with_syncs: bool) -> "Menu":
        """Without the pairs that take too long by themselves."""
        if not self.sets:
            return self
        seconds = horizon - self.tables.space.evaluator.other_seconds
        tables = [self._timed(own, seconds, with_syncs) for own in self.pairs]
        return self.restricted(self.rows.seconds.max(axis=1) <= seconds, tables)

    def _timed(self, pairs: Pairs, most: float, with_syncs: bool) -> Floats:
        """Two tasks take turns if one needs the other, or if they share a GPU."""
        tables, rows, space = self.tables, self.rows, self.tables.space
        firsts, seconds = rows.seconds[pairs.firsts], rows.seconds[pairs.seconds]
        a, b = map(tables.tasks.index, pairs[:2])
        meet = (rows.uses[pairs.firsts] > 0).astype(np.float32) @ (rows.uses[pairs.seconds] > 0).T > 0
        both_train = pairs.second in TRAINING_TASKS
        in_turn = meet | (not both_train and not (space.evaluator.asynchronous and pairs.second == "rollout"))
        times = firsts[:, a, None], seconds[:, b]
        span = np.where(in_turn, np.add(*times), np.maximum(*times))
        allowed = np.isfinite(pairs.table) & (span <= most)
        if space.exclusive:  # a row that has both tasks goes with itself alone
            apart = ~meet & (firsts[:, b, None] == 0) & (seconds[:, a] == 0)
            allowed &= apart | (pairs.firsts[:, None] == pairs.seconds)
        table = np.where(allowed, span if both_train else pairs.table, math.inf)
        if with_syncs and not both_train:
            table = tables.syncs(pairs._replace(table=table), self.sets)
            table[span + table > most] = math.inf
        return table

    def _copied(self, sets: Sequence[Ints], pairs: Sequence[Pairs], sources: Ints) -> "Menu":
        """Each new row has the pairs of its source."""
        found = []
        for own in pairs:
            firsts, seconds = (np.flatnonzero(np.isin(sources, rows)) for rows in (own.firsts, own.seconds))
            places = map(np.searchsorted, (own.firsts, own.seconds), (sources[firsts], sources[seconds]))
            found.append(Pairs(own.first, own.second, firsts, seconds, own.table[np.ix_(*places)]))
        return Menu(self.tables, sets, found)
