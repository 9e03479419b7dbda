"""From what a user pastes to a plan that they can act on."""

import json
import re

import pytest
from playwright.sync_api import expect

from hetrl.catalog.models import find_model
from tests.api.serving import ASYNC, ENDLESS, PRICED, QUICK, SCRIPT
from tests.page.steps import button, downloaded, editor, find_plan, paste

pytestmark = pytest.mark.xdist_group("page")
CHEAPEST = QUICK | {"cluster": PRICED, "objective": "cost", "max_step_seconds": 500, "time_limit_seconds": 7}


def opened(page, service, request):
    plan = service.client.post("/v1/plans", json=request).json()
    page.goto(f"/#/plans/{plan['id']}")
    return plan


def test_a_comparison_is_about_this_plan_stays_with_it_and_opens_each_row(page, service):
    plan = opened(page, service, CHEAPEST)
    button(page, "Compare solvers").click()
    comparison = page.get_by_role("region", name="Comparison")
    expect(comparison.get_by_role("rowheader", name="hybrid")).to_contain_text("this plan")
    expect(comparison).to_contain_text("cheapest")
    expect(comparison.get_by_role("columnheader", name="Price", exact=True)).to_be_visible()
    page.get_by_role("link", name="Plans", exact=True).click()
    page.get_by_role("link", name=plan["id"][:8]).click()
    comparison.get_by_role("link", name="uniform").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("by uniform")
    assert json.loads(downloaded(page, "Download JSON"))["search"]["solver"] == "uniform"


def test_what_would_help_is_listed_drawn_and_opens(page, service):
    opened(page, service, QUICK | {"cluster": PRICED})
    button(page, "What would help?").click()
    explanation = page.get_by_role("region", name="Explanation")
    expect(explanation.get_by_role("row", name="Cut the cap")).to_contain_text("changes what is learnt")
    expect(explanation.get_by_role("img")).to_contain_text("now")
    explanation.get_by_role("link", name="Cut the cap").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Cut the cap")


def test_a_verl_script_goes_in_and_a_better_one_comes_out(page):
    page.goto("/")
    editor(page, "Cluster").fill(json.dumps(PRICED))
    page.get_by_label("A verl script").check()
    script = editor(page, "verl script")
    script.fill(SCRIPT)
    expect(script).to_have_accessible_description(re.compile("--model"))
    page.get_by_label("Model's shape").fill(json.dumps(find_model("Qwen/Qwen3-0.6B").config))
    expect(script).to_have_accessible_description(re.compile("GRPO on "))
    page.get_by_label("Mean response").fill("200")
    page.get_by_label("Engine").select_option("verl-fsdp")
    find_plan(page)
    expect(page.get_by_role("main")).not_to_contain_text("inline model")
    expect(page.get_by_role("main")).to_contain_text("With these changes the launch is predicted to be")
    button(page, "Export").click()
    better = downloaded(page, "Download the script")
    assert ("# mine" in better, "n_gpus_per_node=4" in better) == (True, True)
    page.get_by_label("Launcher").select_option("slurm")
    assert "#SBATCH" in downloaded(page, "Download the script")


def test_a_tools_output_becomes_the_cluster(page, refusals):
    refusals.append("422")
    page.goto("/")
    editor(page, "Cluster").fill("GPU 0: NVIDIA L4 (UUID: GPU-1)\nGPU 1: NVIDIA L4 (UUID: GPU-2)\n")
    button(page, "Make a cluster of it").click()
    expect(editor(page, "Cluster")).to_have_accessible_description(re.compile("2 GPUs on 1 node"))
    button(page, "Import from").click()
    page.get_by_label("What nvidia-smi").fill("nothing of the kind")
    page.get_by_role("dialog").get_by_role("button", name="Import").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("nvidia-smi")


def test_no_typing_over_an_example_loses_the_users_own_text(page):
    page.goto("/")
    editor(page, "Workload").fill("# mine")
    for example in ("A lab's mix", "Across an ocean"):
        button(page, example).click()
        editor(page, "Workload").press("Space")
    page.reload()
    button(page, "Bring it back").click()
    button(page, "Bring it back").click()
    expect(editor(page, "Workload")).to_have_value("# mine")


def test_searches_that_were_left_are_seen_and_cancelled(page, service):
    blocking = [service.client.post("/v1/plans", json=ENDLESS, headers=ASYNC).json()["id"] for _ in range(2)]
    page.goto("/")
    button(page, "Tiny and trainable").click()
    button(page, "Find a plan").click()
    page.get_by_role("link", name="See the searches ahead of it").click()
    expect(page.get_by_role("row", name=blocking[0][:8])).to_contain_text("best predicted step so far")
    for job in blocking:
        button(page, f"Cancel {job[:8]}").click()
        expect(page.get_by_role("row", name=job[:8])).to_contain_text("cancelled")
    expect(page.locator("tbody tr").first).to_contain_text("succeeded")


def test_editing_asks_the_same_question(page, service):
    first = opened(page, service, CHEAPEST | {"workload": QUICK["workload"] | {"engine": "verl"}})
    button(page, "Edit specs").click()
    expect(editor(page, "Workload")).to_have_value(re.compile('"engine": "verl"'))
    expect(page.get_by_label("Longest step")).to_have_value("500")
    second = service.client.get(f"/v1/plans/{find_plan(page)}").json()
    for key in ("objective", "max_step_seconds", "time_limit_seconds", "engine", "solver"):
        assert second["search"][key] == first["search"][key]
    expect(page.get_by_role("main")).not_to_contain_text("Over uniform")


def test_a_refusal_goes_with_its_cause(page):
    page.goto("/")
    paste(page, QUICK)
    page.get_by_label("Objective").select_option("cost")
    expect(editor(page, "Cluster")).to_have_accessible_description(re.compile("the cost objective needs one"))
    page.get_by_label("Objective").select_option("time")
    expect(editor(page, "Cluster")).to_have_accessible_description(re.compile("2 GPUs"))
    paste(page, QUICK | {"workload": QUICK["workload"] | {"actor": "Qwen/Qwen3-32B"}})
    button(page, "Find a plan").click()
    refusal = page.get_by_role("alert").filter(has_text="No plan")
    expect(refusal).to_be_visible()
    paste(page, QUICK)
    expect(refusal).to_have_count(0)


def test_the_search_for_the_lowest_price_shows_its_price(page):
    page.goto("/")
    nodes = [node | {"price_per_hour": 10} for node in ENDLESS["cluster"]["nodes"]]
    paste(page, ENDLESS | {"cluster": ENDLESS["cluster"] | {"nodes": nodes}})
    page.get_by_label("Objective").select_option("cost")
    page.get_by_label("Solver").select_option("ilp")
    page.get_by_label("Time limit (s)").fill("600")
    button(page, "Find a plan").click()
    expect(page.get_by_text("lowest predicted price so far")).to_be_visible()
    button(page, "Cancel").click()
    expect(page.get_by_role("main").get_by_text("was cancelled")).to_be_visible()


def test_the_list_tells_plans_apart_and_deletes_one(page, service):
    plan = service.client.post("/v1/plans", json=CHEAPEST | {"name": "frugal"}).json()
    page.goto("/#/plans")
    row = page.get_by_role("row", name="frugal")
    expect(row).to_contain_text(re.compile(f"1 of 5.*{plan['estimate']['price_per_step']:.3g}.*price.*torch"))
    button(page, f"Delete {plan['id'][:8]}").click()
    button(page, "Delete the plan").click()
    expect(row).to_have_count(0)
    assert service.client.get(f"/v1/plans/{plan['id']}").status_code == 404


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("nodes:\n  - name: a\n    gpus:8\n    gpu: L4\n", "Line 3 .*needs a space"),
        (
            "nodes:\n- {name: a, gpu: L4, gpus: 1, region: ohio}\n"
            "- {name: b, gpu: L4, gpus: 1, region: virgina}\n"
            "links:\n- {between: [ohio, virginia], gbps: 1}",
            r"Line 3 nodes\[1\]\.region",
        ),
    ],
)
def test_a_typo_is_marked_where_it_is(page, text, verdict):
    page.goto("/")
    editor(page, "Cluster").fill(text)
    expect(editor(page, "Cluster")).to_have_accessible_description(re.compile(verdict))


def test_what_the_engine_refuses_is_marked_as_it_is_typed(page):
    page.goto("/")
    paste(page, QUICK | {"workload": QUICK["workload"] | {"precision": "fp32"}})
    page.get_by_label("Engine").select_option("verl")
    expect(editor(page, "Workload")).to_have_accessible_description(re.compile(r"Line \d+ precision"))


def test_assumptions_show_code_as_code(page, plan):
    assert "`" in "".join(plan["estimate"]["assumptions"])
    page.goto(f"/#/plans/{plan['id']}")
    expect(page.locator(".sentences code").first).to_be_visible()
    expect(page.get_by_role("main")).not_to_contain_text("`")
