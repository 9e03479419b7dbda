"""Starts runs, and keeps a task that follows each until it has finished."""

import asyncio
import logging
import uuid
from contextlib import suppress
from pathlib import PurePosixPath

from hetrl.api import limits
from hetrl.api.documents import RunSummary
from hetrl.api.logs import log, redacted, timestamp
from hetrl.api.metrics import Metrics
from hetrl.api.problems import RefusalError, too_many
from hetrl.api.requests import RunRequest, fingerprint
from hetrl.api.runs.admission import admit, configured
from hetrl.api.runs.command import apply_command
from hetrl.api.runs.following import Follower, finish
from hetrl.api.runs.ray_jobs import RayJobs
from hetrl.api.settings import Settings
from hetrl.api.store import plans, runs
from hetrl.api.store.database import Database, UnwritableError
from hetrl.api.workers.pool import Checkers
from hetrl.errors import InputError, RunError
from hetrl.spec.wording import either, show, within

POLL_SECONDS = 1.0
_MOST_POLL_SECONDS = 60
_LOG_CHARACTERS_A_SECOND = 1e6  # Ray sends the whole log each time, so a long one is fetched less often


class Tracker:
    def __init__(self, database: Database, checkers: Checkers, settings: Settings, metrics: Metrics) -> None:
        self._database, self._checkers = database, checkers
        self._config, self._secrets = settings.config, settings.secrets
        self._rays = {name: RayJobs(name, cluster) for name, cluster in self._config.ray_clusters.items()}
        self._followed: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._admitting = asyncio.Lock()  # or two requests could take one key
        metrics.runs.set_function(lambda: len(self._followed))

    def resume(self) -> None:
        for run_id in runs.unfinished(self._database.reader):
            log("run resumed", run_id=run_id)
            self._follow(run_id)

    async def start(self, request: RunRequest, key: str | None) -> str:
        """The id of a new run, or of the one that has this key. It is stored before Ray hears of it."""
        mark = fingerprint(request.model_dump(exclude_none=True))
        if known := self._database.with_key("runs", key, mark):
            return known
        if (plan := plans.find(self._database.reader, request.plan_id)) is None:
            raise InputError(f"there is no plan with the id {show(request.plan_id)}", "plan_id")
        with within("ray_cluster"):
            name = request.ray_cluster or self._only_cluster()
            cluster = configured(name, "ray_clusters", self._config.ray_clusters)
        admitted = await self._checkers.call(admit, plan, self._config)
        try:
            await self._rays[name].probe()
        except RunError as error:
            detail = f"{redacted(str(error), self._secrets)}; nothing was started"
            raise RefusalError(503, detail, type="urn:hetrl:no-ray", title="Ray is out of reach") from None
        run_id = uuid.uuid4().hex
        run = RunSummary(
            id=run_id,
            plan_id=request.plan_id,
            ray_cluster=name,
            ray_job_id=f"hetrl-{run_id}",
            folder=str(PurePosixPath(cluster.runs_folder, run_id)),
            created_at=timestamp(),
            steps_wanted=request.steps or admitted.steps,
        )
        entrypoint = apply_command(cluster, run.folder, request.steps, admitted.on_verl)
        async with self._admitting:
            if known := self._database.with_key("runs", key, mark):
                return known
            if len(self._followed) >= limits.ACTIVE_RUNS:
                raise too_many("runs are unfinished", retry_seconds=60)
            await self._database.write(runs.add, run, key, mark, entrypoint, admitted.package)
            self._follow(run_id)
        log("run accepted", run_id=run_id, plan_id=run.plan_id, ray_cluster=name)
        return run_id

    async def cancel(self, run_id: str) -> None:
        """A full disk must not keep GPUs busy, so then Ray is told all the same."""
        run = runs.get(self._database.reader, run_id).run
        if run.finished_at:
            return
        try:
            await self._database.write(runs.update, run_id, dict[str, object](state="cancelling"))
        except UnwritableError as refusal:
            try:
                await self._ray(run).stop(run.ray_job_id)
            except RunError:
                raise refusal from None
        if run_id in self._followed:
            self._followed[run_id][1].set()

    async def give_up(self, run_id: str) -> None:
        """Cancels it without Ray's word that it has stopped, which a cluster that is gone never gives."""
        run, detail = runs.get(self._database.reader, run_id).run, None
        if run.finished_at:
            return
        try:
            await self._ray(run).stop(run.ray_job_id)
        except RunError as error:
            detail = f"{redacted(str(error), self._secrets)}; if the job still runs, stop it there"
        await finish(self._database, run_id, "cancelled", detail)

    async def close(self) -> None:
        tasks = [task for task, _ in self._followed.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for ray in self._rays.values():
            await ray.close()

    def _only_cluster(self) -> str:
        if not self._rays:
            raise InputError("the service has no Ray cluster; start it with a --config that has ray_clusters")
        if len(self._rays) > 1:
            raise InputError(f"missing, and the service has several; use {either(map(show, self._rays))}")
        return next(iter(self._rays))

    def _ray(self, run: RunSummary) -> RayJobs:
        if run.ray_cluster not in self._rays:
            raise RunError(f"the Ray cluster {run.ray_cluster} is no longer in the service's configuration")
        return self._rays[run.ray_cluster]

    def _follow(self, run_id: str) -> None:
        woken = asyncio.Event()
        self._followed[run_id] = asyncio.create_task(self._keep_up(run_id, woken)), woken
        self._followed[run_id][0].add_done_callback(lambda _: self._followed.pop(run_id))

    async def _keep_up(self, run_id: str, woken: asyncio.Event) -> None:
        follower = Follower(self._database, run_id, self._secrets)
        while not (stored := runs.get(self._database.reader, run_id)).run.finished_at:
            woken.clear()
            try:
                await self._poll(follower, stored.run)
                pause = min(
                    POLL_SECONDS + stored.read_characters / _LOG_CHARACTERS_A_SECOND, _MOST_POLL_SECONDS
                )
            except Exception as error:  # whatever it was, the run goes on, and must be followed
                if not isinstance(error, UnwritableError):
                    log("run not followed", logging.ERROR, error, run_id=run_id)
                pause = 5 * POLL_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), pause)

    async def _poll(self, follower: Follower, run: RunSummary) -> None:
        try:
            await follower.advance(self._ray(run))
        except RunError as error:
            if (detail := f"{redacted(str(error), self._secrets)}; the service keeps trying") != run.detail:
                log("run out of reach", logging.WARNING, run_id=run.id, detail=detail)
                await self._database.write(runs.update, run.id, dict[str, object](detail=detail))
