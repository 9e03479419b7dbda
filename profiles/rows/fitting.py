"""Robust least squares on the logarithms of predicted over measured, with each constant held to its prior."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import expit

from hetrl.cost.fitted import Constants
from hetrl.cost.topology import Floats
from rows.case import Case, mean_seconds

# Past this error a row pulls less and less, so that an odd run does not bend the model.
_ODD = 0.15
# A constant that is off its prior by its doubt costs as much as a row that is off by this.
# Of 0.12, 0.2, 0.3 and 0.45, it gives the lowest held-out error over all rows.
_PRIOR_PULL = 0.2
_PHASE_WEIGHT = 0.5  # of each phase of a step, beside the whole
_LONGEST_STEP = 0.6
_BEARING = 0.02  # the least share of a figure that a constant's term must make up
# Slopes are taken this far on each side, since the model has corners: a time is often the larger of two.
_NUDGE = 0.15


class Free(NamedTuple):
    """A constant to fit."""

    prior: float
    doubt: float
    most: float


class Point(NamedTuple):
    """One measured figure."""

    case: int
    kind: str  # `scored`, `memory` or `phase`
    log_ratio: float


def points(cases: Sequence[Case], constants: Constants) -> list[Point]:
    found = []
    for index, case in enumerate(cases):
        steps = case.steps(constants)
        found.append(Point(index, "scored", math.log(case.predicted(steps) / case.seconds)))
        if case.peak:
            found.append(Point(index, "memory", math.log(case.peak_gib(steps) / case.peak.gib)))
        for timer, seconds in case.timers.items():
            if timer != case.scored and (predicted := mean_seconds(steps, timer)):
                found.append(Point(index, "phase", math.log(predicted / seconds)))
    return found


class Fit:
    """Of the `free` constants. The others stay as they are in `start`."""

    def __init__(
        self, cases: Sequence[Case], free: Mapping[str, Free], start: Constants, rounds: int
    ) -> None:
        self.cases, self._free, self._start = cases, free, start
        found = points(cases, start)
        self._case_of = np.array([point.case for point in found])
        self._sources = np.array([cases[point.case].row.source for point in found])
        # Rows of one source are not independent, so a source counts as the square root of its rows.
        rows = Counter(case.row.source for case in cases)
        self._weights = np.array([rows[source] ** -0.5 for source in self._sources])
        self._weights *= [_PHASE_WEIGHT if point.kind == "phase" else 1 for point in found]
        self._weights /= self._weights.mean()
        self._logs = np.log([start[name] for name in free])
        for done in range(rounds):
            self._base, residuals = self._logs, self._residuals(self._logs)
            self._below, self._above = (self._slopes(residuals, nudge) for nudge in (-_NUDGE, _NUDGE))
            self._logs = self._solve(self._logs, residuals, self._weights > 0, _LONGEST_STEP / (1 + done / 2))

    @property
    def constants(self) -> Constants:
        return self._constants(self._logs)

    @property
    def rows(self) -> dict[str, int]:
        """For each constant, the number of cases that bear on it."""
        bears = np.maximum(abs(self._below), abs(self._above)).T > _BEARING
        return {name: len(set(self._case_of[own])) for name, own in zip(self._free, bears, strict=True)}

    @cached_property
    def without(self) -> dict[str, Constants]:
        """For each source, a fit to the others. The fits reuse the slopes of the whole one."""
        found, whole = {}, self._residuals(self._logs)
        for source in dict.fromkeys(self._sources.tolist()):
            kept = self._sources != source
            logs = self._solve(self._logs, whole, kept, 3 * _LONGEST_STEP)
            for reach in (_LONGEST_STEP, _LONGEST_STEP / 2):
                logs = self._solve(logs, self._residuals(logs), kept, reach)
            found[source] = self._constants(logs)
        return found

    def held_out(self) -> list[Point]:
        """Each case predicted by a fit to the other sources."""
        return [
            point._replace(case=index)
            for index, case in enumerate(self.cases)
            for point in points([case], self.without[case.row.source])
        ]

    def _constants(self, logs: Floats) -> Constants:
        return {**self._start, **dict(zip(self._free, np.exp(logs).tolist(), strict=True))}

    def _residuals(self, logs: Floats) -> Floats:
        return np.array([point.log_ratio for point in points(self.cases, self._constants(logs))])

    def _slopes(self, residuals: Floats, nudge: float) -> Floats:
        nudged = self._base + nudge * np.eye(len(self._free))
        return np.column_stack([(self._residuals(logs) - residuals) / nudge for logs in nudged])

    def _shifts(self, logs: Floats) -> Floats:
        """Of the residuals, from where the slopes were taken, if each constant scaled one term of a sum."""
        moved = logs - self._base
        slopes = self._below + (self._above - self._below) * expit(4 * moved / _NUDGE)
        ratios = 1 + np.maximum(slopes, 0) @ np.expm1(moved) + np.maximum(-slopes, 0) @ np.expm1(-moved)
        return np.asarray(np.log(np.maximum(ratios, 0.05)))

    def _solve(self, logs: Floats, residuals: Floats, kept: NDArray[np.bool], reach: float) -> Floats:
        """The best constants within `reach` of `logs`."""
        priors, doubts, most = np.log(list(self._free.values())).T
        unshifted = residuals - self._shifts(logs)

        def losses(trial: Floats) -> Floats:
            errors = (unshifted + self._shifts(trial))[kept]
            cauchy = np.sign(errors) * _ODD * np.sqrt(np.log1p((errors / _ODD) ** 2))
            return np.concatenate(
                [np.sqrt(self._weights[kept]) * cauchy, _PRIOR_PULL * (trial - priors) / doubts]
            )

        bounds = logs - reach, np.minimum(logs + reach, most)
        return np.asarray(
            least_squares(losses, np.minimum(logs, bounds[1]), bounds=bounds).x, dtype=np.float64
        )
