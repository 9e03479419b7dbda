"""A plan's report as one file, and its views as fragments for a page that links the two style sheets."""

from hetrl.backends.registry import evaluator_for
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.report import explanation
from hetrl.report.changes import launch_changes
from hetrl.report.html.headline import headline
from hetrl.report.html.links import links
from hetrl.report.html.memory import memory
from hetrl.report.html.nodes import regions
from hetrl.report.html.rendering import render
from hetrl.report.html.solvers import baselines, solvers
from hetrl.report.html.tasks import tasks
from hetrl.report.html.timeline import timeline
from hetrl.spec.comparison import Comparison
from hetrl.spec.explanation import Explanation
from hetrl.spec.plan import Plan


def report(plan: Plan, comparison: Comparison | None = None) -> str:
    """Of an evaluated plan. It has no script, and fetches nothing."""
    return render("templates/document.html", **_views(plan, comparison))


def plan_view(plan: Plan) -> str:
    """Of an evaluated plan: one element of class `report`, whose headings start at h2."""
    return render("templates/plan.html", **_views(plan, None))


def comparison_view(comparison: Comparison, shown: str) -> str:
    """For the page of the plan whose id is `shown`."""
    return render("templates/comparison.html", solvers=solvers(comparison, shown))


def explanation_view(found: Explanation) -> str:
    rows = [(label, own, explanation.cells(own, found)) for label, own in explanation.labelled(found)]
    parts = {
        "headings": explanation.HEADINGS,
        "caveat": explanation.CAVEAT,
        "chart": explanation.chart(found),
    }
    return render(
        "templates/explanation.html", found=found, present=explanation.cells(found, found), rows=rows, **parts
    )


def _views(plan: Plan, comparison: Comparison | None) -> dict[str, object]:
    if (estimate := plan.estimate) is None:
        raise ValueError("only an evaluated plan has a view")
    # An estimate keeps only totals, so their parts are worked out again.
    evaluator = evaluator_for(plan.cluster, plan.workload)
    step, topology = evaluate_tasks(evaluator, plan.tasks), evaluator.topology
    return {
        "estimate": estimate,
        "headline": headline(plan, estimate, step.utilization),
        "launch": launch_changes(plan) if plan.launch else None,
        "timeline": timeline(estimate, step),
        "tasks": tasks(plan),
        "regions": regions(plan),
        "memory": memory(estimate, topology, step),
        "links": links(topology, step, estimate),
        "solvers": solvers(comparison) if comparison else baselines(plan.comparable_search, estimate),
    }
