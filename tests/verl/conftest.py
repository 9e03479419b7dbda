import pytest


@pytest.fixture
def no_comparison(monkeypatch):
    """The search that a result is compared with takes most of the time."""
    monkeypatch.setattr("hetrl.planner.best_seconds", lambda *_: None)
