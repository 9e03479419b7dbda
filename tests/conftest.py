"""Whichever test imports Ray first, it is already set to contact nothing outside.

This also divides the tests between xdist's workers.
"""

import os
import runpy
import secrets
import sys
from pathlib import Path

import pytest

from hetrl.launcher.local import QUIET

os.environ.update(QUIET, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, on cores that workers need

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")
sys.path.append(str(STARTUP))  # a private Ray's workers get this path
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))

# These go first, so that the quick ones are left to even out the workers at the end.
SLOW = ("on_ray/", "api/", "page/", "verl/test_real_", "solver/", "launcher/")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the groups that have the most tests


def pytest_collection_modifyitems(items):
    """A file's tests stay together, or each worker would make the plans and fixtures that they share."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
    items.sort(key=lambda item: [not item.nodeid.startswith(f"tests/{start}") for start in SLOW])


@pytest.fixture
def no_comparison(monkeypatch):
    """The search that a result is compared with takes most of the time."""
    monkeypatch.setattr("hetrl.searches.alternative", lambda *_: {})
