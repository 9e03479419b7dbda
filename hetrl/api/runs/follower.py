"""Reconciles a stored run with its Ray job. Each poll starts from the store, so it survives a restart."""

import asyncio
from contextlib import suppress
from pathlib import PurePosixPath

from hetrl.api.config import Settings
from hetrl.api.logs import log, redacted, timestamp
from hetrl.api.runs.gpu_queue import GpuQueue
from hetrl.api.runs.log_parser import failure_reason, parse_log
from hetrl.api.runs.ray_client import JobRejectedError, RayClient, RayJob
from hetrl.api.runs.submission import recount_command, replacing_plan
from hetrl.api.schemas import Replan, RunSummary
from hetrl.api.store import run_queries
from hetrl.api.store.database import Database
from hetrl.api.store.run_queries import RunOutput, StoredRun, Submission
from hetrl.api.worker_calls import StoredPlan
from hetrl.api.worker_pool import DocumentPool
from hetrl.errors import HetRLError, RunError
from hetrl.spec.metrics import RunEvent

_MAX_RETRIES = 30
_FINAL_STATES = {"SUCCEEDED": "succeeded", "FAILED": "failed", "STOPPED": "cancelled"}
_RECOUNT = "-recount"


class RunFollower:
    def __init__(
        self, run_id: str, database: Database, pool: DocumentPool, settings: Settings, queue: GpuQueue
    ) -> None:
        self._id, self._database, self._pool, self._queue = run_id, database, pool, queue
        self._config, self._secrets = settings.config, settings.secrets
        self._retries = 0
        self._waiting: str | None = None  # as its job last said

    async def is_queued(self, run: RunSummary, package: bytes | None) -> bool:
        """Ray has not heard of such a run."""
        if package is None or not (reason := self._queue.waits_for(self._id)):
            return False
        if run.state == "cancelling":
            await self.finish("cancelled")
        elif run.detail != reason:
            await self.update(detail=reason)
        return True

    async def poll(self, ray: RayClient, stored: StoredRun) -> None:
        if not (job := await ray.find(stored.run.ray_job_id)):
            await self._on_missing(ray, stored)
        elif job.is_forgotten:  # it did land, so there is nothing left to submit
            await self._on_missing(ray, stored._replace(package=None))
        elif job.status in _FINAL_STATES:
            await self._on_finished(ray, stored, job)
        else:
            if stored.run.state == "cancelling":
                await ray.stop(stored.run.ray_job_id)
            if stored.package is not None:
                await self._on_submitted()
            await self._fetch_log(ray, stored, ended=False)
            if not run_queries.get_run(self._database.reader, self._id).run.reachable:
                await self.update(reachable=True, detail=self._waiting)

    async def update(self, **changes: object) -> None:
        await self._database.write(run_queries.update_run, self._id, changes)

    async def finish(self, state: str, detail: str | None = None, **changes: object) -> None:
        await self.update(state=state, detail=detail, reachable=True, finished_at=timestamp(), **changes)
        self._queue.leave(self._id)
        log("run finished", run_id=self._id, state=state, detail=detail)

    async def _on_missing(self, ray: RayClient, stored: StoredRun) -> None:
        run = stored.run
        if run.state == "cancelling":
            # A submission that got no answer may still land, and would then hold its GPUs.
            if stored.package is None or not self._should_retry():
                await self.finish("cancelled")
        elif stored.package is not None:
            try:
                await ray.submit(run.ray_job_id, stored.entrypoint, stored.package)
            except JobRejectedError as error:
                await self.finish("failed", redacted(str(error), self._secrets))
            else:
                await self._on_submitted()
                if run_queries.get_run(
                    self._database.reader, self._id
                ).run.finished_at:  # by force, meanwhile
                    await ray.stop(run.ray_job_id)
        elif run.ray_job_id.endswith(_RECOUNT):
            await self.finish(
                "failed", "Ray no longer knows the job, as after a restart of its head; resume the run"
            )
        else:  # it may well have finished first, which only its folder can tell
            command = recount_command(
                self._config.ray_clusters[run.ray_cluster], run.folder, run.steps_wanted
            )
            changes = {"ray_job_id": run.ray_job_id + _RECOUNT}
            await self._database.write(run_queries.replace_job, self._id, Submission(command, b""), changes)

    async def _on_submitted(self) -> None:
        await self._database.write(run_queries.drop_package, self._id)
        await self.update(reachable=True, detail=None)

    async def _on_finished(self, ray: RayClient, stored: StoredRun, job: RayJob) -> None:
        logs, detail = stored.logs, None
        try:
            logs = await self._fetch_log(ray, stored, ended=True)
        except RunError:  # the log is on the driver's node, which may be what has died
            if self._should_retry():
                raise
            detail = "Ray could not give the end of the log, so the last steps may be missing here"
        if job.status == "FAILED":
            own = logs.rpartition(run_queries.RESUMED)[2]
            reason = failure_reason(own, redacted(job.message, self._secrets), job.exit_code)
            detail = "; ".join(filter(None, [reason, detail]))
        model = str(PurePosixPath(stored.run.folder, "model")) if job.status == "SUCCEEDED" else None
        await self.finish(_FINAL_STATES[job.status], detail, model=model)

    async def _fetch_log(self, ray: RayClient, stored: StoredRun, ended: bool) -> str:
        """Store the new lines, and return the log. Ray has no way to ask for less than all."""
        whole = await ray.logs(stored.run.ray_job_id)
        end = len(whole) if ended else whole.rfind("\n") + 1
        if end <= stored.read_characters:
            return stored.logs
        new = await asyncio.to_thread(parse_log, redacted(whole[stored.read_characters : end], self._secrets))
        changes, replans = dict[str, object](), []
        for event, step in new.events:
            if event.kind == "replanned":
                replans.append(await self._replan(event, stored.run.steps_done if step is None else step))
            else:
                self._waiting = f"it waits for {event.text}" if event.kind == "waiting" else None
        if new.steps or any(event.kind != "replanned" for event, _ in new.events):
            self._waiting = None if new.steps else self._waiting
            changes = {
                "state": "pending" if self._waiting else "running",
                "detail": self._waiting,
                "reachable": True,
            }
        output = RunOutput(stored.logs + new.logs, end, new.steps, replans, changes)
        await self._database.write(run_queries.append_output, self._id, output)
        return output.logs

    async def _replan(self, event: RunEvent, after_step: int) -> tuple[Replan, StoredPlan | None]:
        own, plan = run_queries.plan_of(self._database.reader, self._id), None
        if own and event.plan:
            with suppress(HetRLError):
                name = f"as the run {self._id[:8]} went on after step {after_step:,}"
                plan = await self._pool.call(replacing_plan, own, event.plan, name)
        plan_id = plan.summary.id if plan else None
        return Replan(after_step=after_step, reason=event.text, plan_id=plan_id), plan

    def _should_retry(self) -> bool:
        self._retries += 1
        return self._retries <= _MAX_RETRIES
