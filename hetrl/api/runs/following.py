"""Brings a stored run and its job on Ray into step. Each round starts from the store, and so may be the first
after a restart."""

import asyncio
from collections.abc import Sequence

from hetrl.api.logs import log, redacted, timestamp
from hetrl.api.runs.ray_jobs import RayJobs
from hetrl.api.runs.transcript import failure, read_transcript
from hetrl.api.store import runs
from hetrl.api.store.database import Database

_ENDINGS = {"SUCCEEDED": "succeeded", "FAILED": "failed", "STOPPED": "cancelled"}


async def advance(database: Database, ray: RayJobs, run_id: str, secrets: Sequence[str]) -> None:
    stored = runs.get(database.reader, run_id)
    run, cancelling = stored.run, stored.run.state == "cancelling"
    if not (job := await ray.find(run.ray_job_id)):
        if cancelling:
            await _finish(database, run_id, "cancelled")
        elif stored.package:
            await ray.submit(run.ray_job_id, stored.entrypoint, stored.package)
            await database.write(runs.mark_submitted, run_id)
        else:
            lost = "Ray no longer knows the job, as after a restart of its head; see the run's folder"
            await _finish(database, run_id, "failed", lost)
        return
    ending = _ENDINGS.get(job.status)
    if cancelling and not ending:
        await ray.stop(run.ray_job_id)
    if stored.package:
        await database.write(runs.mark_submitted, run_id)

    logs = await _read_on(database, stored, await ray.logs(run.ray_job_id), bool(ending), secrets)
    if ending:
        detail = failure(logs, redacted(job.message, secrets)) if ending == "failed" else None
        await _finish(database, run_id, ending, detail)
    elif run.detail or (run.state == "pending" and job.status == "RUNNING"):
        state = "running" if job.status == "RUNNING" else "pending"
        await database.write(runs.update, run_id, dict[str, object](state=state, detail=None))


async def _read_on(
    database: Database, stored: runs.Stored, whole: str, ended: bool, secrets: Sequence[str]
) -> str:
    """Takes in the lines that are new, and gives the log. Ray has no way to ask for less than all of it."""
    end = len(whole) if ended else whole.rfind("\n") + 1
    if end <= stored.read_characters:
        return stored.logs
    new = await asyncio.to_thread(read_transcript, redacted(whole[stored.read_characters : end], secrets))
    await database.write(runs.extend, stored.run.id, new.steps, logs := stored.logs + new.logs, end)
    return logs


async def _finish(database: Database, run_id: str, state: str, detail: str | None = None) -> None:
    await database.write(
        runs.update, run_id, dict[str, object](state=state, detail=detail, finished_at=timestamp())
    )
    log("run finished", run_id=run_id, state=state, detail=detail)
