"""The answer: the job, its predicted step, and how far to trust it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hetrl.report.devices import devices_of
from hetrl.report.limits import idle_lines, limits_line
from hetrl.report.rivals import rivals
from hetrl.report.summary import alternative_line, job_line, search_lines
from hetrl.report.text import TIMES, figure, seconds
from hetrl.spec.foreign import needs
from hetrl.spec.plan import CHECK, Estimate, Plan, Search
from hetrl.spec.wording import counted
from hetrl.spec.workload import Workload

_FITS = {"yes": ("Fits", "good"), "marginal": ("Barely fits", "warn"), "no": ("Does not fit", "bad")}


class Tile(NamedTuple):
    label: str
    value: str
    note: str
    tone: str = ""


class Headline(NamedTuple):
    job: str
    batch: str
    tiles: list[Tile]
    search: list[str]
    moved: tuple[str, ...]
    limits: str
    idle: list[str]


def headline(plan: Plan, estimate: Estimate, fullness: float) -> Headline:
    tiles = [*_predictions(estimate), _fit(plan, estimate, fullness)]
    search = plan.search if plan.search and plan.search.solver != CHECK else None
    if search:
        tiles += [*(Tile(own.label, own.value, own.words) for own in rivals(plan)), *_gap(search)]
    return Headline(
        job_line(plan, used=len(estimate.peak_memory_gib), clip=lambda name, _: name).plain,
        _batch(plan.workload),
        tiles,
        list(_search(estimate, search)) if search else [],
        search.moved if search else (),
        limits_line(estimate),
        list(idle_lines(estimate)),
    )


def _batch(workload: Workload) -> str:
    size = f"{counted(workload.prompts_per_step, 'prompt')} {TIMES} "
    size += counted(workload.responses_per_prompt, "response")
    lengths = f"{workload.prompt.mean:,.0f} prompt and {workload.response.mean:,.0f} response tokens"
    return " · ".join(
        [f"{size} a step", f"{lengths} on average", workload.precision, *_kind_of_job(workload)]
    )


def _kind_of_job(workload: Workload) -> Iterator[str]:
    figures = {
        "max_staleness": f"up to {workload.staleness} steps stale",
        "epochs_per_step": f"{workload.epochs_per_step} epochs a step",
        "lora": f"LoRA of rank {workload.lora and workload.lora.rank}",
        "oversampling": f"{workload.oversampling}{TIMES} oversampled",
        "turns": f"{workload.turns.mean if workload.turns else 1:g} turns, with "
        f"{workload.completion.mean - workload.response.mean:,.0f} tokens from tools",
    }
    yield from (figures.get(key, words) for key, words in needs(workload).items())


def _predictions(estimate: Estimate) -> Iterator[Tile]:
    error = f"likely within ±{estimate.likely_error:.0%}" if estimate.likely_error else ""
    yield Tile("Predicted step", seconds(estimate.step_seconds), error, "lead")
    hourly = 3600 / estimate.step_seconds
    yield Tile("Tokens a second", figure(estimate.tokens_per_second), f"{figure(hourly)} steps an hour")
    if (price := estimate.price_per_step) is not None:
        yield Tile("Price a step", figure(price), f"{figure(price * hourly)} an hour, for what it uses")


def _fit(plan: Plan, estimate: Estimate, fullness: float) -> Tile:
    devices = devices_of(plan.cluster)
    share = max(used / devices[name].gpu.memory_gib for name, used in estimate.peak_memory_gib.items())
    words, tone = _FITS[estimate.fits]
    if estimate.fits != "yes" and fullness > share and not math.isclose(fullness, share, rel_tol=1e-4):
        return Tile("Memory", words, f"the fullest host peaks at {fullness:,.0%}", tone)
    return Tile("Memory", words, f"the fullest GPU peaks at {share:,.0%}", tone)


def _gap(search: Search) -> Iterator[Tile]:
    if search.gap is None:
        return
    what = "price" if search.objective == "cost" else "step"
    plans = "the search space" if search.job_digest else "all plans"
    note = f"optimal in {what} over" if search.status == "optimal" else f"at most, to the best {what} of"
    note += f" {plans}"
    yield Tile("Proven gap", f"{search.gap:.{1 if search.gap < 0.1 else 0}%}", note)


def _search(estimate: Estimate, search: Search) -> Iterator[str]:
    yield from (row.plain for row in search_lines(search))
    if not search.is_outdated:
        yield from (
            alternative_line(estimate.step_seconds, *own).plain for own in search.alternatives.items()
        )
