"""The verdict on a launch of verl: a plan, with its memory shown phase by phase."""

from rich.console import Group
from rich.text import Text

from hetrl.backends.verl.checking import Verdict
from hetrl.cost.constants import GIB
from hetrl.report.headroom import Peak, memory_table
from hetrl.report.terminal import PlanView
from hetrl.report.text import paragraph
from hetrl.verl import VERSION

_VERDICTS = {
    "yes": ("and is predicted to fit in every phase", "bold green"),
    "marginal": ("but may run out of memory", "bold yellow"),
    "no": ("but is predicted to run out of memory", "bold red"),
}


def verdict_line(verdict: Verdict) -> Text:
    workload, estimate, reading = verdict.plan.workload, verdict.plan.estimate, verdict.reading
    assert estimate
    if reading.notes.refused:
        return paragraph(
            f"This launch will not start on verl {VERSION}. These figures are for once it does.", "bold red"
        )
    words, style = _VERDICTS[estimate.fits]
    if verdict.shortened:
        means = (
            f"prompt of {workload.prompt.mean:.0f} tokens and a mean response of {workload.response.mean:.0f}"
        )
        words, style = f"and is predicted to fit up to a mean {means}", "bold yellow"
    if config := reading.settings.unread_config:
        return paragraph(f"The {config} was not read. The rest breaks none of verl's rules, {words}.", style)
    return paragraph(f"This launch breaks none of verl's rules, {words}.", style)


def check_view(verdict: Verdict) -> Group:
    peaks = [
        (task, Peak(p.needed / p.available, p.needed / GIB, p.available / GIB))
        for task, p in verdict.phases.items()
    ]
    memory = memory_table("The fullest GPU in each phase", peaks)
    return Group(verdict_line(verdict), "", PlanView(verdict.plan, memory))
