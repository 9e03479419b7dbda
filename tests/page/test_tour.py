"""Through the page from end to end."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.api.serving import ENDLESS, TOKEN, TRAINABLE, served, until
from tests.page.steps import button, downloaded, editor, paste, start_run, tab_to

pytestmark = pytest.mark.xdist_group("page")
HOSTILE = "<img src=x onerror=alert(1)>"


def test_from_an_example_to_a_plan_to_a_comparison(page):
    page.goto("/")
    button(page, "Tiny and trainable").click()
    page.get_by_label("Time limit (s)").fill("0.2")
    button(page, "Find a plan").click()
    for heading in ("tiny-llama", "Timeline", "Placement", "Memory"):
        expect(page.get_by_role("heading", name=heading).first).to_be_visible()

    button(page, "Compare solvers").click()
    rows = page.get_by_role("region", name="Comparison").get_by_role("rowheader")
    expect(rows).to_have_count(6)
    page.reload()
    expect(rows).to_have_count(6)
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    button(page, "Edit specs").click()
    expect(button(page, "Tiny and trainable")).to_have_attribute("aria-pressed", "true")


def test_a_mistake_is_shown_at_its_field(page, refusals):
    page.goto("/")
    cluster = editor(page, "Cluster")
    text = "nodes:\n  - name: a\n    gpu: L4\n    gpus: many\n"
    cluster.fill(text)
    expect(cluster).to_have_accessible_description(re.compile(r"Line 4 nodes\[0\]\.gpus.*many"))
    expect(editor(page, "Workload")).to_have_attribute("aria-invalid", "false")
    for way in ("Line 4", "Find a plan"):
        cluster.press("Control+Home")
        button(page, way).click()
        expect(cluster).to_be_focused()
        expect(cluster).to_have_js_property("selectionStart", text.index("gpus"))

    refusals.append("422")  # a price is missed only once the objective is known
    cluster.fill(text.replace("many", "8"))
    page.get_by_label("Objective").select_option("cost")
    button(page, "Find a plan").click()
    expect(cluster).to_have_accessible_description(
        re.compile(r"Line 2 nodes\[0\]\.price_per_hour ?: missing")
    )


def test_typed_text_outlives_a_reload_and_an_example(page):
    page.goto("/")
    editor(page, "Workload").fill("# mine")
    page.reload()
    expect(editor(page, "Workload")).to_have_value("# mine")
    for example in ("A lab's mix", "Across an ocean"):
        button(page, example).click()
    button(page, "Bring it back").click()
    expect(editor(page, "Workload")).to_have_value("# mine")


def test_a_search_outlives_a_reload_and_can_be_cancelled(page, service):
    page.goto("/")
    paste(page, ENDLESS)
    page.get_by_label("Solver").select_option("ilp")
    page.get_by_label("Time limit (s)").fill("600")
    button(page, "Find a plan").click()
    expect(page).to_have_url(re.compile("#/jobs/"))
    job = page.url.partition("#")[2]
    page.reload()
    expect(page.get_by_text("best predicted step so far")).to_be_visible()
    button(page, "Cancel").click()
    expect(page.get_by_role("main").get_by_text("was cancelled")).to_be_visible()
    assert service.client.get(f"/v1{job}").json()["state"] == "cancelled"


def test_a_stored_plan_is_reopened_and_downloaded(page, plan):
    page.goto("/#/plans")
    page.get_by_role("link", name=plan["id"][:8]).click()
    assert json.loads(downloaded(page, "Download JSON")) == plan
    assert downloaded(page, "Download report").startswith("<!doctype html>")


def test_a_run_is_followed_through_a_rewind_and_cancelled(page, plan, ray):
    page.goto(f"/#/plans/{plan['id']}")
    button(page, "Apply").click()
    page.get_by_role("combobox", name="Ray cluster").select_option("spare")
    page.get_by_label("Steps").fill("2000")
    job = start_run(page, ray)
    main = page.get_by_role("main")
    expect(main).to_contain_text("spare")

    for step in range(1, 1101):  # more than one answer holds
        ray.step(job, step, reward=0.25, seconds=2)
    expect(page.get_by_role("img", name="0.250 at step 1100")).to_be_visible()
    expect(main).to_contain_text(
        re.compile(r"1,100 of 2,000.*Measured step2.00 s.*on CPUs.*Predicted step0\.", re.S)
    )
    expect(page.get_by_role("group", name="Log")).to_contain_text("Step 1100")

    for step in (1099, 1100, 1101):
        ray.step(job, step, reward=0.75)
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["0.750"] * 3 + ["0.250"] * 2)

    button(page, "Cancel the run").click()
    page.get_by_role("dialog").get_by_role("button", name="Cancel the run").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    assert ray.jobs[job]["status"] == "STOPPED"


def test_the_keyboard_is_enough(page):
    page.goto("/")
    tab_to(page, button(page, "Dark theme"))
    page.keyboard.press("Enter")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    tab_to(page, button(page, "Tiny and trainable"))
    page.keyboard.press("Space")
    tab_to(page, editor(page, "Cluster"))
    tab_to(page, page.get_by_label("Solver"))
    page.keyboard.press("u")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("heading", name=re.compile("^Plan"), level=1)).to_be_focused()
    expect(page.get_by_text(re.compile("^uniform: "))).to_be_visible()

    tab_to(page, button(page, "Apply"))
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(button(page, "Apply")).to_be_focused()
    page.keyboard.press("Enter")
    tab_to(page, button(page, "Start the run"))
    page.keyboard.press("Enter")
    tab_to(page, button(page, "Cancel the run"))
    page.keyboard.press("Enter")
    expect(button(page, "Keep it running")).to_be_focused()


def test_hostile_names_stay_text(page, ray):
    def is_text():
        expect(page.get_by_role("main").get_by_text(HOSTILE).first).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)

    page.goto("/")
    editor(page, "Cluster").fill(json.dumps({HOSTILE: 1}))
    expect(editor(page, "Cluster")).to_have_accessible_description(re.compile(re.escape(HOSTILE)))
    is_text()
    paste(page, json.loads(re.sub("example-run|tiny-llama|there", HOSTILE, json.dumps(TRAINABLE))))
    page.get_by_label("Solver").select_option("uniform")
    button(page, "Find a plan").click()
    button(page, "Apply").click()
    is_text()
    job = start_run(page, ray)
    ray.jobs[job] |= {"logs": f"Error: {HOSTILE}\n", "status": "FAILED", "driver_exit_code": 4}
    expect(page.get_by_role("heading", level=1)).to_contain_text("failed")
    is_text()
    page.get_by_role("link", name="Plans").click()
    expect(page.get_by_role("table")).to_be_visible()
    is_text()


def test_a_busy_or_absent_service_is_waited_for_with_one_key(page, refusals):
    refusals += ["429", "ERR_FAILED"]
    held, keys = [], set()

    def next_try():
        until(lambda: page.wait_for_timeout(10) or held)
        keys.add(held[0].request.headers["idempotency-key"])
        return held.pop()

    page.route("**/v1/plans", lambda route: held.append(route))
    page.goto("/")
    button(page, "Tiny and trainable").click()
    page.get_by_label("Solver").select_option("uniform")
    button(page, "Find a plan").click()
    next_try().abort()
    expect(page.get_by_text("The service is not answering").first).to_be_visible()
    busy = {"status": 429, "detail": "too many searches are waiting; try again in 1 s"}
    next_try().fulfill(status=429, json=busy, headers={"Retry-After": "1"})
    expect(page.get_by_text("The service is busy: too many searches are waiting.").first).to_be_visible()
    next_try().continue_()
    expect(button(page, "Apply")).to_be_visible()
    expect(page.locator("body > .delay")).to_be_empty()
    assert len(keys) == 1


def test_what_cannot_be_shown_says_why(page, refusals):
    refusals += ["404", "500"]
    page.goto("/#/plans/gone")
    expect(page.get_by_text("There is no plan with the id 'gone'.")).to_be_visible()
    page.route("**/v1/runs?*", lambda route: route.fulfill(status=500, body="a proxy's page"), times=1)
    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_text("The service answered with HTTP 500.")).to_be_visible()
    button(page, "Try again").click()
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()


def test_a_service_with_a_token_and_no_ray_cluster(page, refusals, tmp_path):
    refusals.append("401")
    (tmp_path / "token").write_text(TOKEN)
    with served(tmp_path, "--token-file", tmp_path / "token") as service:
        signed = {"Authorization": f"Bearer {TOKEN}"}
        plan = service.client.post("/v1/plans", json=TRAINABLE, headers=signed).json()
        page.goto(f"{service.url}/#/plans/{plan['id']}")
        field = page.get_by_role("textbox", name="Token")
        field.fill("wrong")
        field.press("Enter")
        expect(page.get_by_text("The service refused that token.")).to_be_visible()
        field.fill(TOKEN)
        field.press("Enter")
        assert json.loads(downloaded(page, "Download JSON")) == plan

        page.reload()
        button(page, "Apply").click()
        expect(page.get_by_role("dialog")).to_contain_text("hetrl serve --config")
        assert TOKEN not in page.url + page.evaluate("JSON.stringify(localStorage)")
