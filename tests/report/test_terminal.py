"""The estimates here are made up, so that these tests do not depend on the cost model."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from hetrl.report.terminal import SCREEN_ROWS, PlanView
from hetrl.report.text import figure
from hetrl.spec.load import load_cluster, load_plan
from hetrl.spec.workload import TASKS

WORKLOAD = {
    "algorithm": "ppo",
    "actor": "Qwen/Qwen3-8B",
    "reward": "Qwen/Qwen3-8B",
    "responses_per_prompt": 1,
    "prompt_tokens": 100,
    "response_tokens": 100,
}
SMALL = {
    "nodes": [
        {"name": "a", "gpu": "A100-SXM-40GB", "gpus": 8, "region": "ohio", "host_memory_gib": 400},
        {"name": "b", "gpu": "L4", "gpus": 4, "region": "paris"},
    ],
    "links": [{"between": ["ohio", "paris"], "gbps": 5, "latency_ms": 40}],
}


def varied(nodes, regions, types, prefix=""):
    """Nodes of eight GPUs, dealt round the regions and the types."""
    return {
        "name": f"{prefix}lab",
        "nodes": [
            {"name": f"n{i}", "gpu": f"{prefix}g{i % types}", "gpus": 8, "region": f"{prefix}r{i % regions}"}
            for i in range(nodes)
        ],
        "links": [
            {"between": [f"{prefix}r0", f"{prefix}r{i}"], "gbps": 5, "latency_ms": 9}
            for i in range(1, regions)
        ],
        "gpu_types": {f"{prefix}g{i}": {"like": "L4"} for i in range(types)},
    }


def plan_on(cluster, baselines=None, **estimate):
    """Seven tasks of ten seconds, one after another, each with a replica on every node."""
    nodes = [[f"{m.name}:{i}" for i in range(len(m.gpus))] for m in load_cluster(cluster).machines]
    replicas = [{"sequences": 1, "stages": [{"gpus": gpus, "layers": 36}]} for gpus in nodes]
    made_up = {
        "step_seconds": 80,
        "tokens_per_second": 12345.6,
        "fits": "yes",
        "tasks": {task: {"start_seconds": 10 * i, "seconds": 10} for i, task in enumerate(TASKS)},
        "transfers": [
            {"name": role, "start_seconds": at, "seconds": 5} for role, at in (("a", 70), ("c", 75))
        ],
        "peak_memory_gib": {gpu: 10 + i for gpus in nodes for i, gpu in enumerate(gpus)},
        "bottleneck": "Rollout is slow.",
        "assumptions": ["Links are as stated."],
    }
    search = {"solver": "hybrid", "seed": 0, "seconds": 1, "evaluations": 9, "baselines": baselines or {}}
    return load_plan(
        {
            "cluster": cluster,
            "workload": WORKLOAD | {"prompts_per_step": len(nodes)},
            "tasks": {task: {"replicas": replicas} for task in TASKS},
            "estimate": made_up | estimate,
            "search": search,
        }
    )


def render(plan, width=80):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(PlanView(plan))
    return console.file.getvalue()


def rows(view, label):
    """The rows that start with a label, with single spaces."""
    return [" ".join(row.split()) for row in view.splitlines() if row.startswith(label)]


def test_it_gives_the_plans_figures():
    view = render(plan_on(SMALL, price_per_step=1.5, host_memory_gib={"a": 100, "b": 300}))
    assert rows(view, "Predicted") == ["Predicted step 80.0 s"]
    assert rows(view, "12,346") == ["12,346 tokens/s · 45.0 steps/h · costs 1.50 a step"]
    assert rows(view, "rollout")[0] == "rollout 12 2x1x(4-8) 8 A100 in ohio; 4 L4 in paris".replace(
        "x", "\xd7"
    )
    assert rows(view, "A100-SXM-40GB")[0].endswith("17.0 of 40.0 57%")
    assert rows(view, "host")[0].endswith("100 of 400 75%")
    assert rows(view, "Bottleneck") == ["Bottleneck Rollout is slow."]
    assert rows(view, "Assumed") == ["Assumed Links are as stated."]


def test_tasks_that_follow_one_another_tile_the_timeline():
    view = render(plan_on(SMALL))
    tracks = [rows(view, label)[-1].split()[-3] for label in (*TASKS, "new weights")]
    assert [cells.count("■") for cells in zip(*tracks, strict=True)] == [1] * len(tracks[0])
    assert tracks[0].startswith("■")
    assert tracks[-1].endswith("■")


@pytest.mark.parametrize(
    ("uniform", "words"),
    [
        (200, "2.50\xd7 as fast as uniform"),
        (80, "1.00\xd7 as fast as uniform"),
        (None, "has no plan that fits"),
    ],
)
def test_the_gain_over_uniform(uniform, words):
    assert words in render(plan_on(SMALL, {"uniform": uniform})).splitlines()[2]


def test_a_plan_that_does_not_fit_says_so():
    view = render(plan_on(SMALL, fits="no", peak_memory_gib={"a:0": 60}))
    assert "does not fit" in view
    assert rows(view, "A100-SXM-40GB")[0].endswith("60.0 of 40.0 none")


@pytest.mark.parametrize("cluster", [varied(8, 8, 3), varied(625, 60, 250), varied(8, 8, 8, "東京" * 50)])
def test_it_fits_one_screen(cluster):
    view = render(plan_on(cluster, bottleneck="Slow. " * 99, assumptions=["It is assumed. " * 8] * 20))
    assert len(view.splitlines()) <= SCREEN_ROWS
    assert max(map(cell_len, view.splitlines())) <= 80
    assert rows(view, "rollout")[0].endswith(" regions")
    assert "more, in the plan's JSON" in view


def test_what_is_left_out_is_counted():
    view = render(plan_on(varied(40, 20, 40)))
    where = rows(view, "rollout")[0]
    assert where.endswith(f"+{40 - where.count('8 g')} more in 20 regions")
    assert "+36 more" in rows(view, "Memory")[0]


@pytest.mark.parametrize("width", [10, 40])
def test_a_narrow_terminal_is_not_overrun(width):
    assert max(map(cell_len, render(plan_on(SMALL), width).splitlines())) <= width


def test_names_are_text():
    view = render(
        plan_on(varied(2, 2, 1, "[/b]:ok:"), bottleneck="\x1b[2J[red]", assumptions=["\x9b1m\u202e"])
    )
    assert all(f"[/b]:ok:{name}" in view for name in ("lab", "g0"))
    assert "?[2J[red]" in view
    assert view.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (0.01234, "0.0123"), (7, "7.00"), (12345.6, "12,346"), (3e20, "3e+20")]
)
def test_figures_have_three_digits(value, text):
    assert figure(value) == text
