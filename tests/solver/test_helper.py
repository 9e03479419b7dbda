"""The second process changes how long a search takes, never what it finds."""

import subprocess
from functools import cache

import pytest

import hetrl
from hetrl.solver import helper
from tests.cases import cluster, link, workload

NODES = cluster(("a", 4, {"region": "x"}), ("b", 2, {"gpu": "L4", "region": "y"}), links=[link("x", "y", 5)])


def found(mode, **options):
    plan = hetrl.plan(NODES, workload(algorithm="ppo", mode=mode), evaluations=30, **options)
    return plan.tasks, plan.estimate, plan.search.model_copy(update={"seconds": 0})


alone = cache(found)


@pytest.fixture
def started(monkeypatch):
    """The processes that a search starts, however small the job."""
    processes, start = [], helper._start
    alone("sync"), alone("async")
    monkeypatch.setattr(helper, "_pays", lambda *_: True)
    monkeypatch.setattr(helper, "_start", lambda *given: processes.append(start(*given)) or processes[-1])
    return processes


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_it_finds_the_same_plan_and_baselines(started, mode):
    assert found(mode) == alone(mode)
    assert [process.returncode for process in started] == [0]


def test_if_it_dies_its_work_is_done_here(started):
    assert found("async", progress=lambda _: [process.kill() for process in started]) == alone("async")
    assert started[0].returncode < 0


def test_if_it_cannot_start_its_work_is_done_here(started, monkeypatch):
    monkeypatch.setattr(subprocess.sys, "executable", "/nowhere/python")
    assert found("sync") == alone("sync")
    assert not started


def test_an_interrupt_leaves_no_process_behind(started):
    def interrupt(progress):
        if progress.step_seconds:
            raise KeyboardInterrupt

    assert found("sync", progress=interrupt)[2].stopped == "interrupted"
    assert started[0].returncode is not None


def test_it_ends_if_its_parent_died_while_it_started(started, monkeypatch):
    monkeypatch.setattr(helper.os, "getpid", lambda: 0)
    assert found("sync") == alone("sync")
    assert started[0].returncode == 1
