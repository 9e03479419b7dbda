"""What a reader sees. `test_html_figures.py` holds the figures to the estimate."""

import re
from html.parser import HTMLParser

import pytest

from hetrl import planner
from hetrl.cost.schedule import Span
from hetrl.report.html.document import comparison_view, plan_view, report
from hetrl.report.html.nodes import Cell, regions
from hetrl.report.html.timeline import wrapped
from hetrl.report.names import gpu_ranges, node_ranges
from hetrl.spec.load import load_comparison, load_plan
from hetrl.spec.plan import Search
from tests.cases import TINY, cluster, link, replica, task, workload

MARKUP = "<x-y>'&amp;\"{{7}}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._parts = [], set(), []
        self.feed(html)
        self.text = re.sub(r"\s+", " ", "".join(self._parts))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self._parts.append(data)


def apart(nodes, rollout="a:0", trainer="b:0", job=None, **choices):
    tasks = {"rollout": task(replica(256, rollout)), "actor_train": task(replica(256, trainer), **choices)}
    return planner.evaluate({"cluster": nodes, "workload": job or workload(), "tasks": tasks})


def comparison_of(*results, **more):
    return load_comparison({"results": [{"seconds": 1} | result for result in results]} | more)


@pytest.fixture(scope="module")
def plan():
    return apart(cluster(("a", 1), ("b", 1)))


def test_a_report_runs_nothing_and_fetches_nothing(plan):
    html = report(plan, comparison_of({"solver": "hybrid", "step_seconds": 2}))
    page = Page(html)
    assert {"script", "link", "img", "iframe"}.isdisjoint(page.tags)
    assert {"href", "src"}.isdisjoint(page.attributes)
    assert not re.search(r"url\(|@import|https?:", html)
    assert "--task-rollout:" in html
    assert ".report .lane" in html
    assert "predictions, not measurements" in page.text


def test_fragments_can_be_put_in_another_page(plan):
    for html in plan_view(plan), comparison_view(comparison_of({"solver": "ilp"}), ""):
        page = Page(html)
        assert html.startswith('<div class="report">')
        assert html.count("<div") == html.count("</div>")
        assert {"script", "style", "h1"}.isdisjoint(page.tags)
        assert {"id", "href"}.isdisjoint(page.attributes)


def test_names_are_text():
    node, region, gpu = (f"{kind}{MARKUP}" for kind in ("node", "region", "gpu"))
    nodes = cluster((node, 1, {"region": region, "gpu": gpu}), ("b", 1, {"region": "far"}))
    nodes["gpu_types"][gpu] = {"like": "L4"}
    nodes |= {"name": f"cluster{MARKUP}", "links": [link(region, "far", 1)]}
    plan = apart(nodes, rollout=f"{node}:0", job=workload(actor=TINY | {"name": f"model{MARKUP}"}))
    search = Search(solver=f"search{MARKUP}", seed=0, seconds=1, evaluations=1, moved=[f"moved{MARKUP}"])
    difference = {"optimal": True, "saving": 0, "most_saving": 0, "beyond_error": False}
    comparison = comparison_of(
        {"solver": f"solver{MARKUP}", "note": f"note{MARKUP}"},
        difference=difference | {"changes": [f"change{MARKUP}"]},
    )
    html = report(plan.model_copy(update={"search": search}), comparison)
    assert "<x-y" not in html
    for kind in ["node", "region", "gpu", "cluster", "model", "search", "moved", "solver", "note", "change"]:
        assert f"{kind}{MARKUP}" in Page(html).text


def test_controls_that_reorder_text_are_shown_but_joiners_are_kept():
    html = comparison_view(comparison_of({"solver": "a\u202eb", "note": "c\u200cd"}), "")
    assert "a?b" in html
    assert "c\u200cd" in html


def test_each_gpu_shows_its_task_and_its_stage():
    nodes = cluster(("a", 4), ("b", 2, {"count": 3}), ("head", 0, {"gpu": None, "gpu_link_gbyte_s": None}))
    tasks = {
        "rollout": task(replica(128, "a:0 a:1"), replica(128, "a:2")),
        "actor_train": task(replica(256, "a:2", "a:1")),
    }
    (region,) = regions(load_plan({"cluster": nodes, "workload": workload(), "tasks": tasks}))
    assert (region.nodes, region.gpus, region.idle) == (5, 10, 7)
    assert [group.names for group in region.groups] == [["a"], ["b-0", "b-1", "b-2"], ["head"]]
    assert dict(region.groups[0].drawing.rows) == {
        "rollout": (Cell(2, 0), Cell(1, 0), Cell(1, None)),
        "actor_train": (Cell(1, None), Cell(1, 2), Cell(1, 1), Cell(1, None)),
        "idle": (Cell(3, None), Cell(1, 0)),
    }


@pytest.mark.parametrize(
    ("names", "ranges"),
    [
        ("head n-10 n-9 n-8", "head n-[8~10]"),
        ("n0 n3 n6 n9 n10", "n[0,3,…,9] n10"),
        ("n0 n2 n4 n5", "n0 n2 n[4~5]"),
        ("n01 n02 n10", "n0[1~2] n10"),
    ],
)
def test_nodes_are_named_as_series(names, ranges):
    assert node_ranges(names.split()) == ranges.replace("~", "\N{EN DASH}").split()


def test_the_same_gpus_of_several_nodes_are_named_once():
    ranges = gpu_ranges(["a:b0:0", "a:b0:1", "a:b1:0", "a:b1:1", "c:0", "c:2"])
    assert ranges == ["a:b[0\N{EN DASH}1]:0\N{EN DASH}1", "c:0,2"]


def test_a_bar_that_passes_the_end_of_the_period_goes_on_from_its_start():
    assert wrapped(Span(2, 6), 8) == [(0.25, 0.75)]
    assert wrapped(Span(6, 4), 8) == [(0.75, 0.25), (0, 0.25)]


def test_a_plan_that_does_not_fit_says_where():
    gpu = Page(plan_view(apart(cluster(("a", 1), ("b", 1), memory_gib=0.25)))).text
    assert "Does not fitthe fullest GPU peaks at" in gpu
    assert "GiB over" in gpu
    small_host = cluster(("a", 1), ("b", 1, {"host_memory_gib": 1}))
    host = Page(plan_view(apart(small_host, offload=True))).text
    assert "Does not fitthe fullest host peaks at" in host


def test_one_gpu_uses_no_link():
    assert "Nothing leaves a node." in plan_view(apart(cluster(("a", 1)), trainer="a:0"))


def test_a_comparison_takes_the_place_of_the_baselines(plan):
    baselines = {"uniform": 2 * plan.estimate.step_seconds, "split": None}
    search = Search(solver="hybrid", seed=0, seconds=1, evaluations=1, baselines=baselines)
    searched = plan.model_copy(update={"search": search})
    assert "Solvers" not in Page(plan_view(plan)).text
    assert re.search("hybrid this plan .* uniform .*2.00. split No plan", Page(plan_view(searched)).text)

    results = {"solver": "none"}, {"solver": "slow", "step_seconds": 8}, {"solver": "ilp", "step_seconds": 2}
    html = report(searched, comparison_of(*results))
    assert re.search("ilp fastest .* slow .* none No plan", Page(html).text)
    assert re.findall(r'class="bar"><i style="width:(.*?)"', html) == ["25.00%", "100.00%"]


def test_the_report_of_a_fleet_is_hardly_longer_than_that_of_two_nodes():
    def page(nodes):
        stages = [" ".join(f"n-{node}:{gpu}" for gpu in range(8)) for node in range(nodes)]
        pipelines = [replica(8, *stages[node : node + 2]) for node in range(0, nodes, 2)]
        tasks = {"rollout": task(*(replica(4, stage) for stage in stages)), "actor_train": task(*pipelines)}
        specs = {"cluster": cluster(("n", 8, {"count": nodes})), "workload": workload(prompts_per_step=nodes)}
        return Page(plan_view(planner.evaluate(specs | {"tasks": tasks})))

    fleet = page(640)
    assert "n-[1,3,…,639]" in fleet.text
    assert len(fleet.tags) - 640 < 1.2 * len(page(2).tags)  # each node's name is there to be searched for
