"""What a user does on the page."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.api.serving import until


def button(page, name):
    return page.get_by_role("button", name=name)


def editor(page, name):
    return page.get_by_role("textbox", name=name)


def paste(page, request):
    for kind in ("cluster", "workload"):
        editor(page, kind).fill(json.dumps(request[kind], indent=2))


def tab_to(page, target):
    """Through the page's order, which must also show where the focus is."""
    expect(target).to_be_visible()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("node => node === document.activeElement"):
            outline = "node => getComputedStyle(node.closest('.editor') ?? node).outlineStyle"
            assert target.evaluate(outline) != "none"
            return
    pytest.fail(f"Tab never reaches {target}")


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.path().read_text()


def start_run(page, ray):
    """From the open dialog. Gives the id of Ray's job."""
    button(page, "Start the run").click()
    expect(page).to_have_url(re.compile("#/runs/"))
    job = f"hetrl-{page.url.rpartition('/')[2]}"
    until(lambda: job in ray.jobs)
    return job


def find_plan(page):
    """From the form. Gives the plan's id."""
    button(page, "Find a plan").click()
    expect(page).to_have_url(re.compile("#/plans/"))
    return page.url.rpartition("/")[2]
