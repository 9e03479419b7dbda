"""The queue of searches. Each search is a job.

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

from hetrl.api import limits, search_calls
from hetrl.api.config import Settings
from hetrl.api.logs import log, timestamp
from hetrl.api.metrics import Metrics
from hetrl.api.problems import ApiError, as_api_error, shutting_down, too_many, unknown_plan
from hetrl.api.schemas import Job, JobKind, SearchProgress
from hetrl.api.search_calls import JobResult, ValidatedSearch
from hetrl.api.store import queries
from hetrl.api.store.database import Database, DiskFullError
from hetrl.api.worker_pool import WorkerPool
from hetrl.errors import HetRLError
from hetrl.solver.budget import Progress

_NICENESS = 10  # so that the server has a core whenever it wants one
_STORE_RETRY_SECONDS = 2
_INTERRUPT_SECONDS = 5  # for a search to return its best plan when the service stops


@dataclass
class _ActiveJob:
    job: Job
    durable: bool
    task: asyncio.Task[None] = field(init=False)
    answered: asyncio.Event = field(default_factory=asyncio.Event)  # it has a result or a problem
    result: bytes | None = None


class JobQueue:
    def __init__(self, database: Database, settings: Settings, metrics: Metrics) -> None:
        self._database, self._settings, self._metrics = database, settings, metrics
        self._pool = WorkerPool("search", _NICENESS, settings.secrets)
        self._slots = asyncio.Semaphore(settings.workers)
        self._active: dict[str, _ActiveJob] = {}
        self._submit_lock = asyncio.Lock()  # or two requests could take one key, or the last place
        self._mean_seconds = 5.0  # a moving average, for Retry-After
        metrics.workers.set(settings.workers)
        metrics.jobs.labels("queued").set_function(lambda: self._count("queued"))
        metrics.jobs.labels("running").set_function(lambda: self._count("running"))

    @property
    def stopping(self) -> bool:
        return self._pool.stopping

    def resume(self) -> None:
        for job, seconds, request in queries.unfinished_jobs(self._database.reader):
            log("job resumed", job_id=job.id)
            self._start(_ActiveJob(job, durable=True), seconds, request)

    def check_capacity(self) -> None:
        if self.stopping:
            raise shutting_down()
        if len(self._active) >= self._settings.workers + self._settings.queue:
            retry_seconds = math.ceil(self._mean_seconds / self._settings.workers)
            raise too_many("searches are waiting", min(retry_seconds, 60))

    async def submit(
        self, kind: JobKind, request: bytes, search: ValidatedSearch, key: str | None, durable: bool
    ) -> str:
        """Return the id of a new job, or of the one that has this key."""
        async with self._submit_lock:
            if known := queries.find_by_key(self._database.reader, "jobs", key, search.fingerprint):
                return known
            self.check_capacity()
            about, name = search.about_plan_id, search.name
            if about and not (name := queries.plan_name(self._database.reader, about)):
                raise unknown_plan(about)
            job = Job(id=uuid.uuid4().hex, kind=kind, name=name, about_plan_id=about, created_at=timestamp())
            if durable:
                await self._database.write(queries.add_job, job, key, search, request)
            if not self.stopping:
                self._start(_ActiveJob(job, durable), search.seconds, request)
            return job.id

    def get(self, job_id: str) -> tuple[Job, bytes | None]:
        """Return a job and its result."""
        active = self._active.get(job_id)
        return (active.job, None) if active else queries.get_job(self._database.reader, job_id)

    def list_page(self, limit: int, cursor: str) -> str:
        """Of the durable ones. The store does not follow a job while it is under way."""

        def fresh(summary: str) -> str:
            job = Job.model_validate_json(summary)
            job = active.job if (active := self._active.get(job.id)) else job
            return job.model_dump_json(exclude={"result"})

        return queries.list_page(self._database.reader, "jobs", limit, cursor, fresh)

    async def wait(
        self, job_id: str, disconnected: Callable[[], Awaitable[object]]
    ) -> tuple[Job, bytes | None]:
        """Wait for a job, or for its client to disconnect, which cancels a job that is not durable."""
        if not (active := self._active.get(job_id)):
            return self.get(job_id)
        waits = [asyncio.ensure_future(each) for each in (active.answered.wait(), disconnected())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in waits if active.durable else (*waits, active.task):
                task.cancel()
        return self.get(job_id) if active.durable else (active.job, active.result)

    async def cancel(self, job_id: str) -> None:
        job, _ = self.get(job_id)
        if not job.finished_at:
            ended = {"state": "cancelled", "finished_at": timestamp(), "progress": None, "problem": None}
            await self._database.write(queries.finish_job, job.model_copy(update=ended), None)
            if active := self._active.get(job_id):
                active.task.cancel()
                await asyncio.wait([active.task])

    async def stop(self) -> None:
        """Let each running search that is not durable return its best plan so far, and cancel the rest.

        A durable job is left for the next start, or a plan that was cut short would be kept for good.
        """
        self._pool.stopping = True
        for active in self._active.values():
            if active.durable or active.job.state == "queued":
                active.task.cancel()
        for seconds in (_INTERRUPT_SECONDS, None):
            if tasks := [active.task for active in self._active.values()]:
                _, unfinished = await asyncio.wait(tasks, timeout=seconds)
                for task in unfinished:
                    task.cancel()
        self._pool.close()

    def _start(self, active: _ActiveJob, seconds: float, request: bytes) -> None:
        def on_done(_: object) -> None:
            job = self._active.pop(active.job.id).job
            active.answered.set()
            if job.finished_at or not self.stopping:
                state = job.state if job.finished_at else "cancelled"
                self._metrics.finished_jobs.labels(job.kind, state).inc()
                log("job finished", job_id=job.id, kind=job.kind, state=state, plan_id=job.plan_id)

        self._active[active.job.id] = active
        active.task = asyncio.create_task(self._run(active, seconds, request))
        active.task.add_done_callback(on_done)

    async def _run(self, active: _ActiveJob, seconds: float, request: bytes) -> None:
        result, problem = None, None
        try:
            result = await self._search(active.job, seconds + limits.OVERRUN_SECONDS, request)
            if not active.durable:
                await self._database.write(queries.add_plans, result.plans)
        except Exception as error:
            if not isinstance(error, HetRLError | ApiError):
                log("job failed", logging.ERROR, error, job_id=active.job.id)
            result, problem = None, as_api_error(error).problem
        ended = {
            "state": "succeeded" if result else "failed",
            "finished_at": timestamp(),
            "progress": None,
            "plan_id": result.plans[0].summary.id if result and active.job.kind == "plan" else None,
            "problem": problem,
        }
        job = active.job.model_copy(update=ended)
        if active.durable:
            await self._store(active, job, result)
        else:
            active.result = result.document if result else None
        active.job = job

    async def _search(self, job: Job, seconds: float, request: bytes) -> JobResult:
        def on_progress(progress: Progress) -> bool:
            job.progress = SearchProgress(**progress._asdict())
            return self.stopping  # an interrupted search returns its best plan so far

        async with self._slots:
            job.state, began = "running", time.monotonic()
            about = queries.get_plan(self._database.reader, job.about_plan_id) if job.about_plan_id else None
            try:
                return await self._pool.call(
                    search_calls.search, job.kind, request, about, seconds=seconds, on_progress=on_progress
                )
            finally:
                elapsed = time.monotonic() - began
                self._mean_seconds += (elapsed - self._mean_seconds) / 5
                self._metrics.job_seconds.labels(job.kind).observe(elapsed)

    async def _store(self, active: _ActiveJob, job: Job, result: JobResult | None) -> None:
        """While the disk is full, the job holds its result and reports the problem."""
        while True:
            try:
                return await self._database.write(queries.finish_job, job, result)
            except Exception as error:
                if not isinstance(error, DiskFullError):
                    log("job not stored", logging.ERROR, error, job_id=job.id)
                active.job.problem = as_api_error(error).problem
                active.answered.set()
                await asyncio.sleep(_STORE_RETRY_SECONDS)

    def _count(self, state: str) -> int:
        return sum(active.job.state == state for active in self._active.values())
