"""Starts and cancels runs, and polls Ray for each until it has finished."""

import asyncio
import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from hetrl.api import limits
from hetrl.api.config import Settings
from hetrl.api.logs import log, redacted, timestamp
from hetrl.api.metrics import Metrics
from hetrl.api.problems import ApiError, too_many
from hetrl.api.runs.log_parser import failure_reason, parse_log
from hetrl.api.runs.ray_client import JobRejectedError, RayClient, RayJob
from hetrl.api.runs.submission import apply_command, look_up, package_plan
from hetrl.api.schemas import RunRequest, RunSummary
from hetrl.api.store import queries
from hetrl.api.store.database import Database, DiskFullError
from hetrl.api.store.queries import StoredRun
from hetrl.api.worker_calls import fingerprint
from hetrl.api.worker_pool import DocumentPool
from hetrl.errors import InputError, RunError
from hetrl.spec.wording import either, show, within

POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 60
_LOG_CHARACTERS_PER_SECOND = 1e6  # Ray sends the whole log each time, so a long one is fetched less often
_MAX_RETRIES = 30
_FINAL_STATES = {"SUCCEEDED": "succeeded", "FAILED": "failed", "STOPPED": "cancelled"}


class _RunSync:
    """Reconciles a stored run with its Ray job. Each poll starts from the store, so it survives a restart."""

    def __init__(self, database: Database, run_id: str, secrets: Sequence[str]) -> None:
        self._database, self._id, self._secrets = database, run_id, secrets
        self._retries = 0

    async def poll(self, ray: RayClient) -> None:
        stored = queries.get_run(self._database.reader, self._id)
        if not (job := await ray.find(stored.run.ray_job_id)):
            await self._on_missing(ray, stored)
        elif job.status in _FINAL_STATES:
            await self._on_finished(ray, stored, job)
        else:
            await self._on_unfinished(ray, stored, job)

    async def _on_unfinished(self, ray: RayClient, stored: StoredRun, job: RayJob) -> None:
        run = stored.run
        if run.state == "cancelling":
            await ray.stop(run.ray_job_id)
        if stored.package:
            await self._database.write(queries.drop_package, self._id)
        await self._fetch_log(ray, stored, ended=False)
        if run.detail or (run.state == "pending" and job.status == "RUNNING"):
            state = "running" if job.status == "RUNNING" else "pending"
            await _update(self._database, self._id, state=state, detail=None)

    async def _on_missing(self, ray: RayClient, stored: StoredRun) -> None:
        if stored.run.state == "cancelling":
            # A submission that got no answer may still land, and would then hold its GPUs.
            if not (stored.package and self._should_retry()):
                await _finish(self._database, self._id, "cancelled")
        elif stored.package:
            try:
                await ray.submit(stored.run.ray_job_id, stored.entrypoint, stored.package)
            except JobRejectedError as error:
                await _finish(self._database, self._id, "failed", redacted(str(error), self._secrets))
            else:
                await self._database.write(queries.drop_package, self._id)
        else:
            lost = "Ray no longer knows the job, as after a restart of its head; see the run's folder"
            await _finish(self._database, self._id, "failed", lost)

    async def _on_finished(self, ray: RayClient, stored: StoredRun, job: RayJob) -> None:
        logs, detail = stored.logs, None
        try:
            logs = await self._fetch_log(ray, stored, ended=True)
        except RunError:  # the log is on the driver's node, which may be what has died
            if self._should_retry():
                raise
            detail = "Ray could not give the end of the log, so the last steps may be missing here"
        if job.status == "FAILED":
            reason = failure_reason(logs, redacted(job.message, self._secrets))
            detail = "; ".join(filter(None, [reason, detail]))
        await _finish(self._database, self._id, _FINAL_STATES[job.status], detail)

    async def _fetch_log(self, ray: RayClient, stored: StoredRun, ended: bool) -> str:
        """Store the new lines, and return the log. Ray has no way to ask for less than all."""
        whole = await ray.logs(stored.run.ray_job_id)
        end = len(whole) if ended else whole.rfind("\n") + 1
        if end <= stored.read_characters:
            return stored.logs
        text = redacted(whole[stored.read_characters : end], self._secrets)
        new = await asyncio.to_thread(parse_log, text)
        logs = stored.logs + new.logs
        await self._database.write(queries.append_run_output, self._id, new.steps, logs, end)
        return logs

    def _should_retry(self) -> bool:
        self._retries += 1
        return self._retries <= _MAX_RETRIES


class RunManager:
    def __init__(self, database: Database, pool: DocumentPool, settings: Settings, metrics: Metrics) -> None:
        self._database, self._pool = database, pool
        self._config, self._secrets = settings.config, settings.secrets
        self._clients = {name: RayClient(name, each) for name, each in self._config.ray_clusters.items()}
        self._pollers: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._submit_lock = asyncio.Lock()  # or two requests could take one key
        metrics.runs.set_function(lambda: len(self._pollers))

    def resume(self) -> None:
        for run_id in queries.unfinished_runs(self._database.reader):
            log("run resumed", run_id=run_id)
            self._start_polling(run_id)

    async def start(self, request: RunRequest, key: str | None) -> str:
        """Return the id of a new run, or of the one that has this key. It is stored before Ray gets it."""
        digest = fingerprint(request.model_dump(exclude_none=True))
        if known := queries.find_by_key(self._database.reader, "runs", key, digest):
            return known
        if (plan := queries.find_plan(self._database.reader, request.plan_id)) is None:
            raise InputError(f"there is no plan with the id {show(request.plan_id)}", "plan_id")
        with within("ray_cluster"):
            name = request.ray_cluster or self._only_cluster()
            cluster = look_up(name, "ray_clusters", self._config.ray_clusters)
        packaged = await self._pool.call(package_plan, plan, self._config)
        try:
            await self._clients[name].ping()
        except RunError as error:
            detail = f"{redacted(str(error), self._secrets)}; nothing was started"
            raise ApiError(503, detail, type="urn:hetrl:no-ray", title="Ray is out of reach") from None
        run_id = uuid.uuid4().hex
        run = RunSummary(
            id=run_id,
            plan_id=request.plan_id,
            ray_cluster=name,
            ray_job_id=f"hetrl-{run_id}",
            folder=str(PurePosixPath(cluster.runs_folder, run_id)),
            created_at=timestamp(),
            steps_wanted=request.steps or packaged.steps,
        )
        entrypoint = apply_command(cluster, run.folder, request.steps, packaged.on_verl)
        async with self._submit_lock:
            if known := queries.find_by_key(self._database.reader, "runs", key, digest):
                return known
            if len(self._pollers) >= limits.ACTIVE_RUNS:
                raise too_many("runs are unfinished", retry_seconds=60)
            await self._database.write(queries.add_run, run, key, digest, entrypoint, packaged.package)
            self._start_polling(run_id)
        log("run accepted", run_id=run_id, plan_id=run.plan_id, ray_cluster=name)
        return run_id

    async def cancel(self, run_id: str) -> None:
        """A full disk must not keep GPUs busy, so then Ray is told all the same."""
        run = queries.get_run(self._database.reader, run_id).run
        if run.finished_at:
            return
        try:
            await _update(self._database, run_id, state="cancelling")
        except DiskFullError as disk_full:
            try:
                await self._client(run).stop(run.ray_job_id)
            except RunError:
                raise disk_full from None
        if run_id in self._pollers:
            self._pollers[run_id][1].set()

    async def force_cancel(self, run_id: str) -> None:
        """Mark it cancelled without Ray's confirmation, which a cluster that is gone never gives."""
        run, detail = queries.get_run(self._database.reader, run_id).run, None
        if run.finished_at:
            return
        try:
            await self._client(run).stop(run.ray_job_id)
        except RunError as error:
            detail = f"{redacted(str(error), self._secrets)}; if the job still runs, stop it there"
        await _finish(self._database, run_id, "cancelled", detail)

    async def close(self) -> None:
        tasks = [task for task, _ in self._pollers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for ray in self._clients.values():
            await ray.close()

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

    def _start_polling(self, run_id: str) -> None:
        wake = asyncio.Event()
        self._pollers[run_id] = asyncio.create_task(self._poll_until_finished(run_id, wake)), wake
        self._pollers[run_id][0].add_done_callback(lambda _: self._pollers.pop(run_id))

    async def _poll_until_finished(self, run_id: str, wake: asyncio.Event) -> None:
        sync = _RunSync(self._database, run_id, self._secrets)
        while not (stored := queries.get_run(self._database.reader, run_id)).run.finished_at:
            wake.clear()
            try:
                await self._poll(sync, stored.run)
                log_seconds = stored.read_characters / _LOG_CHARACTERS_PER_SECOND
                pause = min(POLL_SECONDS + log_seconds, _MAX_POLL_SECONDS)
            except Exception as error:  # whatever it was, the run goes on, and must be polled
                if not isinstance(error, DiskFullError):
                    log("run not polled", logging.ERROR, error, run_id=run_id)
                pause = 5 * POLL_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(wake.wait(), pause)

    async def _poll(self, sync: _RunSync, run: RunSummary) -> None:
        try:
            await sync.poll(self._client(run))
        except RunError as error:
            if (detail := f"{redacted(str(error), self._secrets)}; the service keeps trying") != run.detail:
                log("Ray unreachable", logging.WARNING, run_id=run.id, detail=detail)
                await _update(self._database, run.id, detail=detail)


async def _update(database: Database, run_id: str, **changes: object) -> None:
    await database.write(queries.update_run, run_id, changes)


async def _finish(database: Database, run_id: str, state: str, detail: str | None = None) -> None:
    await _update(database, run_id, state=state, detail=detail, finished_at=timestamp())
    log("run finished", run_id=run_id, state=state, detail=detail)
