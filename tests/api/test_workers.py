import asyncio
import os
import time

import pytest

import hetrl
from hetrl.api import limits
from hetrl.api.problems import ApiError
from hetrl.api.worker_pool import DocumentPool, WorkerPool
from hetrl.cost.layer import layer_times
from hetrl.errors import InputError
from hetrl.spec.fields import read_whole
from tests.api.serving import QUICK


def on_a_worker(story, secrets=(), niceness=0):
    async def run():
        pool = WorkerPool("test", niceness, secrets)
        try:
            await story(lambda *call: pool.call(*call, seconds=120))
        finally:
            pool.close()

    asyncio.run(run())


def test_a_worker_outlasts_errors_and_output_and_has_no_secrets(monkeypatch):
    monkeypatch.setenv("SOME_NAME", "a-secret\n")

    async def story(call):
        pid = await call(os.getpid)
        with pytest.raises(InputError, match="too large"):
            await call(read_whole, 3, 1, 2)
        with pytest.raises(RuntimeError, match="ValueError"):
            await call(int, "x")
        await call(os.write, 1, b"stray output")
        assert await call(os.getenv, "SOME_NAME") is None
        assert await call(os.getpid) == pid != os.getpid()

    on_a_worker(story, secrets=["a-secret"])


def test_a_worker_that_has_died_or_grown_is_replaced():
    async def story(call):
        with pytest.raises(ApiError, match="exit code 7"):
            await call(os._exit, 7)
        pid = await call(os.getpid)
        await call(eval, "len(b'x' * (__import__('resource').getrusage(0).ru_maxrss * 1024 + 2**29))")
        assert await call(os.getpid) != pid

    on_a_worker(story)


def test_a_worker_gives_way_to_the_server_and_is_out_of_reach_of_ctrl_c():
    async def story(call):
        assert await call(os.nice, 0) == min(os.nice(0) + 5, 19)
        assert await call(os.getsid, 0) == os.getsid(0)  # niceness counts only within a session
        assert await call(os.getpgrp) != os.getpgrp()

    on_a_worker(story, niceness=5)


def cached_layers(plan_first):
    if plan_first:
        hetrl.plan(QUICK["cluster"], QUICK["workload"], evaluations=5)
    return layer_times.cache_info().currsize


def test_a_worker_keeps_nothing_of_its_last_search():
    async def story(call):
        assert await call(cached_layers, True) > 0
        assert await call(cached_layers, False) == 0

    on_a_worker(story)


def test_documents_are_limited_in_time_and_number(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_DOCUMENTS", 1)
    monkeypatch.setattr(limits, "DOCUMENT_SECONDS", 0.1)

    async def story():
        pool = DocumentPool([])
        calls = [pool.call(time.sleep, 600) for _ in range(limits.DOCUMENT_WORKERS + 2)]
        return [refusal.status for refusal in await asyncio.gather(*calls, return_exceptions=True)]

    assert asyncio.run(story()) == [422] * (limits.DOCUMENT_WORKERS + 1) + [429]
