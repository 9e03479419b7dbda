"""The verdict on a launch of verl: a plan, with its memory shown phase by phase."""

from collections.abc import Mapping

from rich.console import Group

from hetrl.cost.constants import GIB
from hetrl.cost.fullest import Fullest
from hetrl.report.headroom import Peak, memory_table
from hetrl.report.terminal import PlanView
from hetrl.report.text import line
from hetrl.spec.plan import Plan
from hetrl.spec.workload import Task

_VERDICTS = {
    "yes": ("and is predicted to fit in every phase", "bold green"),
    "marginal": ("but may run out of memory", "bold yellow"),
    "no": ("but is predicted to run out of memory", "bold red"),
}


def check_view(plan: Plan, phases: Mapping[Task, Fullest]) -> Group:
    assert plan.estimate
    words, style = _VERDICTS[plan.estimate.fits]
    peaks = [
        (task, Peak(p.needed / p.available, p.needed / GIB, p.available / GIB)) for task, p in phases.items()
    ]
    memory = memory_table("The fullest GPU in each phase", peaks)
    return Group(
        line(f"This launch breaks none of verl's rules, {words}.", style), "", PlanView(plan, memory)
    )
