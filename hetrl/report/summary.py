"""The answer in a few lines: the job, its step time, and how the search went."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from hetrl.report.rivals import rivals
from hetrl.report.text import TIMES, clipped, figure, line, seconds
from hetrl.spec.engines import DEFAULT_ENGINE
from hetrl.spec.plan import CHECK, Estimate, Plan, Search
from hetrl.spec.wording import counted

if TYPE_CHECKING:
    from hetrl.solver.budget import Progress

_FIT_NOTES = {"marginal": ("barely fits", "bold yellow"), "no": ("does not fit", "bold red")}
_STOPS = {
    "time limit": "stopped at the time limit",
    "evaluations": "the most asked for",
    "effort": "effort spent",
}


def summary(plan: Plan, estimate: Estimate) -> Group:
    rows = [
        job_line(plan, used=len(estimate.peak_memory_gib)),
        _step(estimate),
        *(rival.line for rival in rivals(plan)),
        _rates(estimate),
    ]
    if search := plan.comparable_search:
        rows += [alternative_line(estimate.step_seconds, *entry) for entry in search.alternatives.items()]
    if plan.search:
        rows += search_lines(plan.search) * (plan.search.solver != CHECK)
    return Group(*rows)


def progress_line(progress: "Progress", elapsed: float) -> Text:
    best = "no plan yet" if progress.step_seconds is None else f"best step {seconds(progress.step_seconds)}"
    best = best if progress.price_per_step is None else f"lowest price {figure(progress.price_per_step)}"
    text = line(f"Searching: {best}  ")
    text.append(f"{counted(progress.evaluations, 'evaluation')} in {elapsed:.0f} s ({progress.phase})", "dim")
    return text


def job_line(plan: Plan, used: int, clip: Callable[[str, int], str] = clipped) -> Text:
    workload, cluster = plan.workload, plan.cluster
    model = clip(workload.models["rollout"].title.rpartition("/")[2], 24)
    total = sum(len(machine.gpus) for machine in cluster.machines)
    gpus = counted(total, "GPU") if used == total else f"{used:,} of {total:,} GPUs"
    place = f"{clip(cluster.name, 20)}, " if cluster.name else ""
    engine = "" if workload.engine == DEFAULT_ENGINE else f", {workload.engine}"
    return line(f"{model} · {workload.algorithm.upper()}, {workload.mode}{engine} · {place}{gpus}", "bold")


def _step(estimate: Estimate) -> Text:
    text = line("Predicted step ").append(seconds(estimate.step_seconds), "bold cyan")
    if estimate.likely_error:
        text.append(f" ±{estimate.likely_error:.0%}")
    if estimate.fits in _FIT_NOTES:
        text.append(" · ").append(*_FIT_NOTES[estimate.fits])
    return text


def alternative_line(step: float, engine: str, best: float | None) -> Text:
    name = (
        f"An unrestricted plan, on the {engine} engine,"
        if engine == DEFAULT_ENGINE
        else f"The best plan found for {engine}"
    )
    if best is None:
        return line(f"No plan that fits was found for {engine}")
    if (gain := round(step / best, 2)) <= 1:
        return line(f"{name} is predicted to be no faster ({seconds(best)})")
    return (
        line(f"{name} would be ")
        .append(f"{gain:,.2f}{TIMES}", "bold green")
        .append(f" as fast ({seconds(best)})")
    )


def _rates(estimate: Estimate) -> Text:
    rates = [
        f"{figure(estimate.tokens_per_second)} tokens/s",
        f"{figure(3600 / estimate.step_seconds)} steps/h",
    ]
    if estimate.price_per_step is not None:
        rates.append(f"costs {figure(estimate.price_per_step)} a step")
    return line(" · ".join(rates))


def search_lines(search: Search) -> list[Text]:
    """A bound that has a digest is about a search space, and any other is the floor under all plans."""
    effort = f"{counted(search.evaluations, 'evaluation')} in {search.seconds:,.1f} s"
    stop = _STOPS.get(search.stopped or "", search.stopped)
    optimal = "optimal in its space" if search.job_digest else "optimal of all plans"
    ending = optimal if search.status == "optimal" else stop
    gap = "" if search.gap is None else f" · proven gap {search.gap:.{1 if search.gap < 0.1 else 0}%}"
    gap += " in price" if gap and search.objective == "cost" else ""
    rows = [f"{search.solver}: {', '.join(filter(None, (effort, ending)))}{gap}"]
    if search.job_digest and search.floor_seconds:
        space = re.search(r"\((.*)\)", search.bound_holds_for or "")
        covers = f"Search space: {space[1]} · " if space else ""
        rows.append(f"{covers}no plan at all beats {seconds(search.floor_seconds)}")
    return [line(row, "dim") for row in rows]
