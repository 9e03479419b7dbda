"""Searches, from their place in the queue to their stored result.

A job is durable if its client can come back for it: it was asked for with `respond-async` or with a key.
Such a job is stored before it is acknowledged, and runs again after a restart. Any other lives only as long
as its request.
"""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from hetrl.api import limits, work
from hetrl.api.documents import Job, Problem, SearchProgress
from hetrl.api.logs import log, timestamp
from hetrl.api.metrics import Metrics
from hetrl.api.problems import RefusalError, refusal_for, stopping, too_many
from hetrl.api.requests import Checked, Kind
from hetrl.api.store import jobs, plans
from hetrl.api.store.database import Database, UnwritableError
from hetrl.api.work import Found
from hetrl.api.workers.pool import Pool
from hetrl.api.workers.worker import Worker
from hetrl.errors import HetRLError
from hetrl.solver.budget import Progress

_STORE_AGAIN_SECONDS = 2
_LAST_WORD_SECONDS = 5  # for a search to give its best plan when the service stops


@dataclass
class LiveJob:
    job: Job
    durable: bool
    task: asyncio.Task[None] = field(init=False)
    answered: asyncio.Event = field(default_factory=asyncio.Event)  # it has a result or a problem
    worker: Worker | None = None
    result: bytes | None = None


class Jobs:
    def __init__(self, database: Database, pool: Pool, queue: int, metrics: Metrics) -> None:
        self._database, self._pool, self._metrics = database, pool, metrics
        self._most = pool.size + queue
        self._live: dict[str, LiveJob] = {}
        self._admitting = asyncio.Lock()  # or two requests could take one key, or the last place
        self._usual_seconds = 5.0
        self.stopping = False
        metrics.workers.set(pool.size)
        metrics.jobs.labels("queued").set_function(lambda: self._count("queued"))
        metrics.jobs.labels("running").set_function(lambda: self._count("running"))

    def resume(self) -> None:
        for job, seconds, request in jobs.unfinished(self._database.reader):
            log("job resumed", job_id=job.id)
            self._start(LiveJob(job, durable=True), seconds, request)

    def check_room(self) -> None:
        if self.stopping:
            raise stopping()
        if len(self._live) >= self._most:
            raise too_many("searches are waiting", min(math.ceil(self._usual_seconds / self._pool.size), 60))

    async def submit(
        self, kind: Kind, request: bytes, checked: Checked, key: str | None, durable: bool
    ) -> str:
        """The id of a new job, or of the one that has this key."""
        async with self._admitting:
            if known := self._database.with_key("jobs", key, checked.fingerprint):
                return known
            self.check_room()
            job = Job(id=uuid.uuid4().hex, kind=kind, created_at=timestamp())
            if durable:
                await self._database.write(jobs.add, job, key, checked, request)
            if not self.stopping:
                self._start(LiveJob(job, durable), checked.seconds, request)
            return job.id

    def get(self, job_id: str) -> tuple[Job, bytes | None]:
        """With its result."""
        live = self._live.get(job_id)
        return (live.job, None) if live else jobs.get(self._database.reader, job_id)

    async def answer(self, job_id: str, hang_up: Callable[[], Awaitable[object]]) -> tuple[Job, bytes | None]:
        """Waits for it, or for its client to go, which ends a job that is not durable."""
        if not (live := self._live.get(job_id)):
            return self.get(job_id)
        waits = [asyncio.ensure_future(each) for each in (live.answered.wait(), hang_up())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*waits, *([] if live.durable else [live.task])):
                task.cancel()
        return self.get(job_id) if live.durable else (live.job, live.result)

    async def cancel(self, job_id: str) -> None:
        job, _ = self.get(job_id)
        if not job.finished_at:
            ended = {"state": "cancelled", "finished_at": timestamp(), "progress": None, "problem": None}
            await self._database.write(jobs.finish, job.model_copy(update=ended), None)
            if live := self._live.get(job_id):
                live.task.cancel()
                await asyncio.wait([live.task])

    async def stop(self) -> None:
        """A durable job is left for the next start, or a plan that was cut short would be kept for good."""
        self.stopping = True
        for live in self._live.values():
            live.worker.interrupt() if live.worker and not live.durable else live.task.cancel()
        for seconds in (_LAST_WORD_SECONDS, None):
            if tasks := [live.task for live in self._live.values()]:
                for task in (await asyncio.wait(tasks, timeout=seconds))[1]:
                    task.cancel()

    def _start(self, live: LiveJob, seconds: float, request: bytes) -> None:
        def forget(_: object) -> None:
            job = self._live.pop(live.job.id).job
            live.answered.set()
            if job.finished_at or not self.stopping:
                state = job.state if job.finished_at else "cancelled"
                self._metrics.finished_jobs.labels(job.kind, state).inc()
                log("job finished", job_id=job.id, kind=job.kind, state=state, plan_id=job.plan_id)

        self._live[live.job.id] = live
        live.task = asyncio.create_task(self._run(live, seconds, request))
        live.task.add_done_callback(forget)

    async def _run(self, live: LiveJob, seconds: float, request: bytes) -> None:
        found, problem = None, None
        try:
            found = await self._search(live, seconds, request)
            if found.summary and not live.durable:
                await self._database.write(plans.add, found.summary, found.document)
        except Exception as error:
            if not isinstance(error, HetRLError | RefusalError):
                log("job failed", logging.ERROR, error, job_id=live.job.id)
            found, problem = None, Problem(**refusal_for(error).document)
        ended = {
            "state": "succeeded" if found else "failed",
            "finished_at": timestamp(),
            "progress": None,
            "plan_id": found and found.summary and found.summary.id,
            "problem": problem,
        }
        job = live.job.model_copy(update=ended)
        if live.durable:
            await self._store(live, job, found)
        else:
            live.result = found.document if found else None
        live.job = job

    async def _search(self, live: LiveJob, seconds: float, request: bytes) -> Found:
        def note(progress: Progress) -> None:
            live.job.progress = SearchProgress(**progress._asdict())

        async with self._pool.worker() as live.worker:
            live.job.state, began = "running", time.monotonic()
            try:
                found: Found = await live.worker.call(
                    work.search, live.job.kind, request, seconds=seconds + limits.OVERRUN_SECONDS, report=note
                )
                return found
            finally:
                live.worker, taken = None, time.monotonic() - began
                self._usual_seconds += (taken - self._usual_seconds) / 5
                self._metrics.job_seconds.labels(live.job.kind).observe(taken)

    async def _store(self, live: LiveJob, job: Job, found: Found | None) -> None:
        """While the disk is full, the job holds its result and says so."""
        while True:
            try:
                return await self._database.write(jobs.finish, job, found)
            except Exception as error:
                if not isinstance(error, UnwritableError):
                    log("job not stored", logging.ERROR, error, job_id=job.id)
                live.job.problem = Problem(**refusal_for(error).document)
                live.answered.set()
                await asyncio.sleep(_STORE_AGAIN_SECONDS)

    def _count(self, state: str) -> int:
        return sum(live.job.state == state for live in self._live.values())
