"""Starts, resumes and cancels runs, and has each followed until it has finished."""

import asyncio
import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from hetrl.api import limits
from hetrl.api.config import Settings
from hetrl.api.logs import log, redacted, timestamp
from hetrl.api.metrics import Metrics
from hetrl.api.problems import ApiError, too_many, unknown_plan
from hetrl.api.runs.follower import RunFollower
from hetrl.api.runs.gpu_queue import GpuQueue
from hetrl.api.runs.ray_client import RayClient
from hetrl.api.runs.submission import PackagedPlan, apply_command, look_up, package_plan
from hetrl.api.schemas import RunRequest, RunSummary
from hetrl.api.store import queries, run_queries
from hetrl.api.store.database import Database, DiskFullError
from hetrl.api.store.run_queries import StoredRun, Submission
from hetrl.api.worker_calls import fingerprint
from hetrl.api.worker_pool import DocumentPool
from hetrl.errors import InputError, RunError
from hetrl.spec.metrics import PLAN_FILE
from hetrl.spec.wording import either, show, within

POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 60
_LOG_CHARACTERS_PER_SECOND = 1e6  # Ray sends the whole log each time, so a long one is fetched less often


class _Poller(NamedTuple):
    task: asyncio.Task[None]
    wake: asyncio.Event


class RunManager:
    def __init__(self, database: Database, pool: DocumentPool, settings: Settings, metrics: Metrics) -> None:
        self._database, self._pool, self._settings = database, pool, settings
        self._config, self._secrets = settings.config, settings.secrets
        self._clients = {name: RayClient(name, each) for name, each in self._config.ray_clusters.items()}
        self._pollers: dict[str, _Poller] = {}
        self._queue = GpuQueue()
        self._submit_lock = asyncio.Lock()  # or two requests could take one key, or resume one run
        metrics.runs.set_function(lambda: len(self._pollers))

    def start_polling(self) -> None:
        for run, gpus in run_queries.unfinished_runs(self._database.reader):
            log("run resumed", run_id=run.id)
            self._follow(run, gpus)

    async def start(self, request: RunRequest, key: str | None) -> str:
        """Return the id of a new run, or of the one that has this key. It is stored before Ray gets it."""
        digest = fingerprint(request.model_dump(exclude_none=True))
        if known := queries.find_by_key(self._database.reader, "runs", key, digest):
            return known
        if (plan := queries.find_plan(self._database.reader, request.plan_id)) is None:
            raise unknown_plan(request.plan_id)
        with within("ray_cluster"):
            name = request.ray_cluster or self._only_cluster()
            cluster = look_up(name, "ray_clusters", self._config.ray_clusters)
        run_id = uuid.uuid4().hex
        folder = str(PurePosixPath(cluster.runs_folder, run_id))
        packaged, job = await self._prepare(plan, name, folder, request.steps)
        run = RunSummary(
            id=run_id,
            plan_id=request.plan_id,
            ray_cluster=name,
            ray_job_id=f"hetrl-{run_id}",
            folder=folder,
            created_at=timestamp(),
            steps_wanted=request.steps or packaged.steps,
            predicted_step_seconds=packaged.step_seconds,
        )
        async with self._submit_lock:
            if known := queries.find_by_key(self._database.reader, "runs", key, digest):
                return known
            self._check_capacity()
            run.detail = self._queue.would_wait_for(name, job.gpus)
            await self._database.write(run_queries.add_run, run, key, digest, plan, job)
            self._follow(run, job.gpus)
        log("run accepted", run_id=run_id, plan_id=run.plan_id, ray_cluster=name)
        return run_id

    async def resume(self, run_id: str, steps: int | None) -> None:
        """With its first plan, since a node that it lost may be back."""
        run = self._ended(run_id)
        if (plan := run_queries.plan_of(self._database.reader, run_id)) is None:
            command = f"hetrl apply {run.folder}/{PLAN_FILE} --ray auto -o {run.folder}"
            raise ApiError(409, f"the run's plan was deleted; resume it on the cluster, with `{command}`")
        with within("ray_cluster"):
            look_up(run.ray_cluster, "ray_clusters", self._config.ray_clusters)
        steps = steps or run.steps_wanted
        packaged, job = await self._prepare(plan, run.ray_cluster, run.folder, steps)
        async with self._submit_lock:
            run = self._ended(run_id)
            if poller := self._pollers.get(run_id):  # after a forced end, it may still be waiting for Ray
                poller.task.cancel()
                await asyncio.wait([poller.task])
            self._check_capacity()
            fresh = {
                "state": "pending",
                "detail": self._queue.would_wait_for(run.ray_cluster, job.gpus),
                "ray_job_id": f"hetrl-{run_id}-{uuid.uuid4().hex[:6]}",
                "steps_wanted": steps,
                "predicted_step_seconds": packaged.step_seconds,
            }
            run = run.model_copy(update=fresh | {"finished_at": None, "model": None, "replans": []})
            await self._database.write(run_queries.requeue, run, job)
            self._follow(run, job.gpus)
        log("run queued again", run_id=run_id)

    async def cancel(self, run_id: str) -> None:
        """A full disk must not keep GPUs busy, so then Ray is told all the same."""
        run = run_queries.get_run(self._database.reader, run_id).run
        if run.finished_at:
            return
        try:
            await self._follower(run_id).update(state="cancelling")
        except DiskFullError as disk_full:
            try:
                await self._client(run).stop(run.ray_job_id)
            except RunError:
                raise disk_full from None
        if run_id in self._pollers:
            self._pollers[run_id].wake.set()

    async def force_cancel(self, run_id: str) -> None:
        """Mark it cancelled without Ray's confirmation, which a cluster that is gone never gives."""
        run, detail = run_queries.get_run(self._database.reader, run_id).run, None
        if run.finished_at:
            return
        try:
            if not self._queue.waits_for(run_id):
                await self._client(run).stop(run.ray_job_id)
        except RunError as error:
            reason = redacted(str(error), self._secrets).partition(";")[0]
            detail = f"{reason}; if the job still runs, stop it there"
        await self._follower(run_id).finish("cancelled", detail)

    async def close(self) -> None:
        tasks = [poller.task for poller in self._pollers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for ray in self._clients.values():
            await ray.close()

    async def _prepare(
        self, plan: bytes, ray_cluster: str, folder: str, steps: int | None
    ) -> tuple[PackagedPlan, Submission]:
        packaged = await self._pool.call(package_plan, plan, self._config)
        try:
            await self._clients[ray_cluster].ping()
        except RunError as error:
            detail = f"{redacted(str(error), self._secrets)}. Nothing was started"
            raise ApiError(503, detail, type="urn:hetrl:no-ray", title="Ray is out of reach") from None
        command = apply_command(self._config.ray_clusters[ray_cluster], folder, steps, packaged.on_verl)
        return packaged, Submission(command, packaged.package, packaged.gpus)

    def _ended(self, run_id: str) -> RunSummary:
        if not (run := run_queries.get_run(self._database.reader, run_id).run).finished_at:
            raise ApiError(409, f"the run is {run.state}; only one that has ended can be resumed")
        return run

    def _check_capacity(self) -> None:
        if len(self._pollers) >= limits.ACTIVE_RUNS:
            raise too_many("runs are unfinished", retry_seconds=60)

    def _only_cluster(self) -> str:
        if not self._clients:
            raise InputError("the service has no Ray cluster; start it with a --config that has ray_clusters")
        if len(self._clients) > 1:
            raise InputError(f"missing, and the service has several; use {either(map(show, self._clients))}")
        return next(iter(self._clients))

    def _client(self, run: RunSummary) -> RayClient:
        if run.ray_cluster not in self._clients:
            raise RunError(f"the Ray cluster {run.ray_cluster} is no longer in the service's configuration")
        return self._clients[run.ray_cluster]

    def _follower(self, run_id: str) -> RunFollower:
        return RunFollower(run_id, self._database, self._pool, self._settings, self._queue)

    def _follow(self, run: RunSummary, gpus: Sequence[str]) -> None:
        self._queue.join(run.id, run.ray_cluster, gpus)
        wake = asyncio.Event()
        self._pollers[run.id] = _Poller(asyncio.create_task(self._poll_until_finished(run.id, wake)), wake)
        self._pollers[run.id].task.add_done_callback(lambda _: self._pollers.pop(run.id))

    async def _poll_until_finished(self, run_id: str, wake: asyncio.Event) -> None:
        follower = self._follower(run_id)
        while not (stored := run_queries.get_run(self._database.reader, run_id)).run.finished_at:
            wake.clear()
            try:
                if not await follower.is_queued(stored.run, stored.package):
                    await self._poll(follower, stored)
                log_seconds = stored.read_characters / _LOG_CHARACTERS_PER_SECOND
                pause = min(POLL_SECONDS + log_seconds, _MAX_POLL_SECONDS)
            except Exception as error:  # whatever it was, the run goes on, and must be polled
                if not isinstance(error, DiskFullError):
                    log("run not polled", logging.ERROR, error, run_id=run_id)
                pause = 5 * POLL_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(wake.wait(), pause)

    async def _poll(self, follower: RunFollower, stored: StoredRun) -> None:
        try:
            await follower.poll(self._client(stored.run), stored)
        except RunError as error:
            detail = f"{redacted(str(error), self._secrets)}. The service keeps trying"
            if detail != stored.run.detail:
                log("Ray unreachable", logging.WARNING, run_id=stored.run.id, detail=detail)
                await follower.update(detail=detail, reachable=False)
