"""The page in headless Chromium, against a real service."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.fake_ray import fake_ray
from tests.api.serving import EAGER, TRAINABLE, served

CHROMIUM = shutil.which("chromium")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MILLISECONDS = 120_000  # only so that a fault does not hang the tests
# The page's pauses between polls and tries are most of a test's time.
HURRY = "{ const wait = setTimeout; setTimeout = (work, delay) => wait(work, delay / 5); }"


@pytest.fixture(scope="package")
def ray():
    with fake_ray() as ray:
        yield ray


@pytest.fixture(scope="package")
def service(tmp_path_factory, ray):
    folder = tmp_path_factory.mktemp("page")
    clusters = {name: {"address": ray.address, "runs_folder": "/runs"} for name in ("lab", "spare")}
    (folder / "config.json").write_text(json.dumps({"ray_clusters": clusters}))
    with served(folder, "--config", folder / "config.json", prelude=EAGER) as service:
        yield service


@pytest.fixture(scope="package")
def plan(service):
    return service.client.post("/v1/plans", json=TRAINABLE).json()


@pytest.fixture
def refusals():
    """What a test expects in the console, where the browser logs every failed request."""
    return []


@pytest.fixture(scope="package")
def tab(service):
    """The tests share one, since Chromium takes a second or more to open another."""
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH to drive the page")
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        tab = browser.new_page(base_url=service.url, reduced_motion="reduce")
        tab.set_default_timeout(PATIENCE_MILLISECONDS)
        tab.add_init_script(HURRY)
        yield tab


@pytest.fixture
def page(tab, refusals, service, ray):
    """It fails any test that logs an error, or asks another site than the one that it is on."""
    faults, addresses = [], []
    listeners = {
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "pageerror": lambda error: faults.append(repr(error)),
        "request": lambda request: addresses.append(request.url.removeprefix("blob:")),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1000, "height": 700})
    yield tab
    origin = tab.evaluate("localStorage.clear(), sessionStorage.clear(), location.origin")
    tab.goto("about:blank")
    tab.unroute_all()
    ray.stop_all(service.client)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [fault for fault in faults if not any(known in fault for known in refusals)] == []
    assert [address for address in addresses if not address.startswith(f"{origin}/")] == []
