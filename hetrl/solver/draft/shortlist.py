"""The best deals of a survey, after successive halving has improved the crews that they need."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from hetrl.solver.draft.crewing import Crewing
from hetrl.solver.draft.lanes import Draft, Scheme
from hetrl.solver.draft.model import Model
from hetrl.solver.draft.moves import Moves
from hetrl.solver.draft.schemes import explore
from hetrl.solver.draft.survey import Survey

# Deals that are costed in all when schemes are explored. Each scheme takes as long as this many more.
_DEALS_TRIED, _FIXED_DEALS = 4_000_000, 3000
_SCHEMES_KEPT = 40
# How many sets of GPUs have their crews improved in each round.
CONTENDERS = (64, 32, 16, 8)
_DEALS_READ = 1000


def shortlist(survey: Survey, model: Model, moves: Moves, tries: float, most: int) -> list[Draft]:
    """No two give the trainers the same GPUs. `tries` changes are made to crews in all."""
    schemes: list[Scheme] = []
    for done, contenders in enumerate(CONTENDERS):
        survey.refresh(hopeful=True)
        if done % 2 == 0:
            schemes = _best_schemes(survey, model)
        for crewing in _contenders(survey, _ranked(survey, model, schemes), contenders):
            crewing.improve(
                moves, survey.neighbours[crewing], math.ceil(tries / len(CONTENDERS) / contenders)
            )
    survey.refresh(hopeful=False)
    deals: dict[tuple[Crewing, ...], tuple[Scheme, int]] = {}
    for scheme, deal in _ranked(survey, model, schemes):
        deals.setdefault(survey.needed(scheme, deal), (scheme, deal))
    drafts = [survey.draft(*deal) for deal in list(deals.values())[: 3 * most]]
    return [draft for draft in sorted(drafts, key=model.fitness)[:most] if model.fitness(draft) < math.inf]


def _best_schemes(survey: Survey, model: Model) -> list[Scheme]:
    """Many reach the same step by leaving a lane empty, and two of those are enough."""
    most = _DEALS_TRIED // (len(survey.sets[0]) + _FIXED_DEALS)
    seconds = explore(model.space, lambda scheme: float(survey.steps(model, scheme).min()), most)
    alike: dict[float, list[Scheme]] = {}
    for scheme in sorted(seconds, key=seconds.__getitem__):
        alike.setdefault(seconds[scheme], []).append(scheme)
    return [scheme for schemes in alike.values() for scheme in schemes[:2]][:_SCHEMES_KEPT]


def _ranked(survey: Survey, model: Model, schemes: Sequence[Scheme]) -> Iterator[tuple[Scheme, int]]:
    """The quickest deals, each with the scheme that suits it."""
    steps = np.array([survey.steps(model, scheme) for scheme in schemes])
    best, seconds = steps.argmin(axis=0), steps.min(axis=0)
    for deal in np.argsort(seconds, kind="stable")[:_DEALS_READ].tolist():
        if seconds[deal] < math.inf:
            yield schemes[best[deal]], deal


def _contenders(survey: Survey, deals: Iterator[tuple[Scheme, int]], most: int) -> list[Crewing]:
    found: dict[Crewing, None] = {}
    for deal in deals:
        found |= dict.fromkeys(survey.needed(*deal))
        if len(found) >= most:
            break
    return list(found)
