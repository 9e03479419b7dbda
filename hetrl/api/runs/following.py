"""Brings a stored run and its job on Ray into step. Each round starts from the store, and so may be the first
after a restart."""

import asyncio
from collections.abc import Sequence

from hetrl.api.logs import log, redacted, timestamp
from hetrl.api.runs.ray_jobs import RayJob, RayJobs, RejectedError
from hetrl.api.runs.transcript import failure, read_transcript
from hetrl.api.store import runs
from hetrl.api.store.database import Database
from hetrl.errors import RunError

_ENDINGS = {"SUCCEEDED": "succeeded", "FAILED": "failed", "STOPPED": "cancelled"}
_PATIENT_ROUNDS = 30


class Follower:
    def __init__(self, database: Database, run_id: str, secrets: Sequence[str]) -> None:
        self._database, self._id, self._secrets = database, run_id, secrets
        self._rounds_waited = 0

    async def advance(self, ray: RayJobs) -> None:
        stored = runs.get(self._database.reader, self._id)
        if not (job := await ray.find(stored.run.ray_job_id)):
            await self._without_job(ray, stored)
        elif job.status in _ENDINGS:
            await self._end(ray, stored, job)
        else:
            await self._go_on(ray, stored, job)

    async def _go_on(self, ray: RayJobs, stored: runs.Stored, job: RayJob) -> None:
        run = stored.run
        if run.state == "cancelling":
            await ray.stop(run.ray_job_id)
        if stored.package:
            await self._database.write(runs.drop_package, self._id)
        await self._read_on(ray, stored, ended=False)
        if run.detail or (run.state == "pending" and job.status == "RUNNING"):
            state = "running" if job.status == "RUNNING" else "pending"
            await self._database.write(runs.update, self._id, dict[str, object](state=state, detail=None))

    async def _without_job(self, ray: RayJobs, stored: runs.Stored) -> None:
        if stored.run.state == "cancelling":
            # A submission that got no answer may still land, and would then hold its GPUs.
            if not (stored.package and self._waits()):
                await finish(self._database, self._id, "cancelled")
        elif stored.package:
            try:
                await ray.submit(stored.run.ray_job_id, stored.entrypoint, stored.package)
            except RejectedError as error:
                await finish(self._database, self._id, "failed", redacted(str(error), self._secrets))
            else:
                await self._database.write(runs.drop_package, self._id)
        else:
            lost = "Ray no longer knows the job, as after a restart of its head; see the run's folder"
            await finish(self._database, self._id, "failed", lost)

    async def _end(self, ray: RayJobs, stored: runs.Stored, job: RayJob) -> None:
        logs, detail = stored.logs, None
        try:
            logs = await self._read_on(ray, stored, ended=True)
        except RunError:  # the log is on the driver's node, which may be what has died
            if self._waits():
                raise
            detail = "Ray could not give the end of the log, so the last steps may be missing here"
        if job.status == "FAILED":
            detail = "; ".join(filter(None, [failure(logs, redacted(job.message, self._secrets)), detail]))
        await finish(self._database, self._id, _ENDINGS[job.status], detail)

    async def _read_on(self, ray: RayJobs, stored: runs.Stored, ended: bool) -> str:
        """Takes in the lines that are new, and gives the log. Ray has no way to ask for less than all."""
        whole = await ray.logs(stored.run.ray_job_id)
        end = len(whole) if ended else whole.rfind("\n") + 1
        if end <= stored.read_characters:
            return stored.logs
        text = redacted(whole[stored.read_characters : end], self._secrets)
        new = await asyncio.to_thread(read_transcript, text)
        await self._database.write(runs.extend, self._id, new.steps, logs := stored.logs + new.logs, end)
        return logs

    def _waits(self) -> bool:
        self._rounds_waited += 1
        return self._rounds_waited <= _PATIENT_ROUNDS


async def finish(database: Database, run_id: str, state: str, detail: str | None = None) -> None:
    await database.write(
        runs.update, run_id, dict[str, object](state=state, detail=detail, finished_at=timestamp())
    )
    log("run finished", run_id=run_id, state=state, detail=detail)
