"""Jobs that were run both in sync mode and asynchronously, and what that gained."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scipy.optimize import brentq

from hetrl import InputError
from hetrl.cost.fitted import FITTED, Constants
from hetrl.profiler.calibration import STEP
from rows.case import Case, mean_seconds
from rows.facts import Facts
from rows.rl_steps import rl_case
from rows.table import Row, SkipError

_SAME_JOB = (
    *("framework", "train_engine", "model", "gpu_match", "prompts_per_step"),
    *("response_tokens_cap", "sequence_tokens_cap"),
)
_SHORTEST = 64
GAINS = ("async_gain", "async_gain_blind")


class Pair(NamedTuple):
    sync: Case
    other: Case
    blind: Case  # the other run, at the sync run's lengths where its own are not stated

    @property
    def measured(self) -> float:
        return self.sync.row.needed("step_s") / self.other.row.needed("step_s")

    def predicted(self, constants: Constants = FITTED) -> dict[str, float]:
        """By the name of each way to score it."""
        sync, other, blind = (mean_seconds(case.steps(constants), STEP) for case in self)
        return dict(zip(GAINS, (sync / other, sync / blind), strict=True))


def find_pairs(rows: Sequence[Row], facts: Facts) -> Iterator[Pair]:
    """Each async run with the sync run of its job that has the nearest number of GPUs."""
    timed = [row for row in rows if row["step_s"]]
    for row in (row for row in timed if row["schedule"] != "sync"):
        job = [row[column] for column in _SAME_JOB]
        partners = [own for own in timed if own["schedule"] == "sync" and [own[c] for c in _SAME_JOB] == job]
        try:
            if partners:
                sync = min(partners, key=lambda own: abs(own.count("gpu_count") - row.count("gpu_count")))
                first, own = _lengths(sync, facts), _lengths(row, facts)
                yield Pair(
                    *(
                        rl_case(Row(cells), facts)
                        for cells in (sync.cells | first, row.cells | own, row.cells | first)
                    )
                )
        except (SkipError, InputError):
            continue


def _lengths(row: Row, facts: Facts) -> dict[str, str]:
    """Where a source gives no mean length, the one that explains the time of the run's update."""
    if row["response_tokens_mean"] or row["derived_sequence_tokens_mean"]:
        return {}

    def excess(mean: float) -> float:
        case = rl_case(Row({**row.cells, "response_tokens_mean": str(mean)}), facts)
        return mean_seconds(case.steps(), ("actor_train",)) - row.needed("update_actor_s")

    if excess(_SHORTEST) * excess(cap := row.needed("response_tokens_cap")) > 0:
        raise SkipError("no mean length explains its update")
    return {"response_tokens_mean": f"{brentq(excess, _SHORTEST, cap, rtol=0.02):.0f}"}
