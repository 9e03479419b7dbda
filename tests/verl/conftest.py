import pytest


@pytest.fixture
def no_comparison(monkeypatch):
    """The search that a result is compared with takes most of the time."""
    for module in ("hetrl.planner", "hetrl.verl.checking"):
        monkeypatch.setattr(f"{module}.best_seconds", lambda *_: None)
