"""Operating runs from the page."""

import pytest
from playwright.sync_api import expect

import hetrl
from hetrl.api.config import load_config
from tests.api.serving import until
from tests.page.steps import button, start_run

pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture
def started(page, plan, ray):
    """The id of a running job, whose page is open."""
    page.goto(f"/#/plans/{plan['id']}")
    button(page, "Apply").click()
    ray.step(job := start_run(page, ray), 1)
    expect(state(page)).to_contain_text("running")
    return job


def state(page):
    return page.get_by_role("heading", level=1)


def test_a_run_queues_and_says_for_what(page, plan, ray, started):
    page.get_by_role("link", name="Open its plan").click()
    button(page, "Apply").click()
    button(page, "Start the run").click()
    expect(page.get_by_text(f"until the run {started.removeprefix('hetrl-')} has ended")).to_be_visible()
    expect(state(page)).to_contain_text("pending")
    ray.jobs[started]["status"] = "SUCCEEDED"
    job = f"hetrl-{page.url.rpartition('/')[2]}"
    until(lambda: job in ray.jobs)
    ray.event(job, "started")
    expect(state(page)).to_contain_text("running")


def test_a_ray_that_is_down_is_named_and_the_sample_configuration_has_its_token(
    page, plan, ray, refusals, tmp_path, monkeypatch
):
    refusals.append("503")
    ray.failing = ("GET",)
    page.goto(f"/#/plans/{plan['id']}")
    button(page, "Apply").click()
    button(page, "Start the run").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(ray.address)
    sample = page.evaluate("document.getElementById('no-ray').content.querySelector('pre').textContent")
    (tmp_path / "service.yaml").write_text(sample)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "rays")
    assert load_config(tmp_path / "service.yaml").ray_clusters["lab"].token == "rays"


def test_a_run_on_a_dead_cluster_is_ended_and_later_resumed(page, ray, started):
    ray.failing = ("GET", "POST")
    for way in ("Cancel the run", "End it now"):
        button(page, way).click()
        page.get_by_role("dialog").get_by_role("button", name="the run").click()
    expect(state(page)).to_contain_text("cancelled")
    ray.failing, before = (), set(ray.jobs)
    button(page, "Resume").click()
    [job] = until(lambda: page.wait_for_timeout(10) or ray.jobs.keys() - before)
    ray.step(job, 2)
    expect(page.get_by_role("main")).to_contain_text("2 of 60")
    expect(state(page)).to_contain_text("running")


def test_a_lost_node_and_the_plan_that_replaced_it_are_shown(page, plan, ray, started):
    cluster = plan["cluster"] | {"nodes": plan["cluster"]["nodes"][1:], "links": []}
    smaller = hetrl.plan(cluster, plan["workload"], evaluations=5)
    ray.event(started, "replanned", "The run has lost fast.", smaller.to_dict())
    main = page.get_by_role("main")
    expect(main).to_contain_text("After step 1: The run has lost fast.")
    expect(main).to_contain_text(f"Predicted step{smaller.estimate.step_seconds:#.3g} s")
    page.get_by_role("link", name="Open the plan that replaced it").click()
    expect(state(page)).to_contain_text("went on after step 1")


def test_the_list_follows_its_runs(page, ray, started):
    page.get_by_role("link", name="Runs").click()
    row = page.locator("tbody tr").first
    ray.step(started, 2)
    expect(row).to_contain_text("2 of 60")
    ray.failing = ("GET",)
    expect(row).to_contain_text("unreachable")


def test_closing_the_dialog_while_it_is_busy_leaves_no_run_going(page, plan, service):
    held = []
    page.route("**/v1/runs", lambda route: held.append(route))
    page.goto(f"/#/plans/{plan['id']}")
    button(page, "Apply").click()
    button(page, "Start the run").click()
    until(lambda: page.wait_for_timeout(10) or held)
    button(page, "Close").click()
    with page.expect_response(lambda reply: reply.request.method == "DELETE") as cancelling:
        held[0].continue_()
    assert cancelling.value.json()["id"] == service.client.get("/v1/runs").json()["items"][0]["id"]
    assert cancelling.value.json()["state"] in ("cancelling", "cancelled")


def test_a_run_that_ray_forgot_shows_what_its_folder_holds(page, ray, started):
    del ray.jobs[started]
    recount = until(lambda: ray.jobs.get(f"{started}-recount"))
    ray.step(recount["submission_id"], 60)
    recount["status"] = "SUCCEEDED"
    expect(state(page)).to_contain_text("succeeded")
    expect(page.get_by_role("main")).to_contain_text("60 of 60")


def test_the_log_keeps_a_selection_and_the_end_names_the_model(page, ray, started):
    log = page.get_by_role("group", name="Log")
    expect(log).to_contain_text("Step 1")
    log.evaluate("log => getSelection().setBaseAndExtent(log.firstChild, 0, log.firstChild, 6)")
    ray.jobs[started]["logs"] += "\x1b[36m(worker)\x1b[0m hello\n"
    for step in range(2, 802):
        ray.step(started, step)
    ray.jobs[started]["status"] = "SUCCEEDED"
    expect(
        page.get_by_text(f"The trained model is in /runs/{started.removeprefix('hetrl-')}/model")
    ).to_be_visible()
    expect(log).to_contain_text("\n(worker) hello")
    assert page.evaluate("getSelection().toString()") == "Step 1"
    expect(page.get_by_text("Each point is the mean of 3 steps.")).to_have_count(2)
