"""Ray's Jobs API over HTTP. Its own client would need Ray here, at the cluster's version, and would block."""

import json
import shlex
from typing import Any, NamedTuple

import httpx2

from hetrl.api.config import RayCluster
from hetrl.errors import RunError

_TIMEOUT = httpx2.Timeout(60, connect=5)  # a submission waits for the head's agent
_PROBE_SECONDS = 5
_SHOWN_CHARACTERS = 300


class RejectedError(RunError):
    """To ask again would change nothing."""


class RayJob(NamedTuple):
    status: str  # PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED
    message: str


class RayJobs:
    """Each call raises `RunError` if the cluster does not do as it is asked."""

    def __init__(self, name: str, cluster: RayCluster) -> None:
        self._name, self._has_token = name, bool(cluster.token)
        headers = {"Authorization": f"Bearer {cluster.token}"} if cluster.token else {}
        # A proxy for the outside would be sent the token, and rarely reaches a cluster.
        self._client = httpx2.AsyncClient(
            base_url=cluster.address, headers=headers, timeout=_TIMEOUT, trust_env=False
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def probe(self) -> None:
        self._read(await self._ask("GET", "/api/version", timeout=_PROBE_SECONDS), "ray_version")

    async def submit(self, job_id: str, entrypoint: str, package: bytes) -> None:
        """`package` is a zip of the folder in which it starts. Ray refuses a second job with the same id."""
        self._check(await self._ask("PUT", f"/api/packages/gcs/{job_id}.zip", content=package))
        environment = {"working_dir": f"gcs://{job_id}.zip"}
        command = f"{_keeping_folder_to_itself(job_id)} {entrypoint}"
        job = {"submission_id": job_id, "entrypoint": command, "runtime_env": environment}
        self._check(await self._ask("POST", "/api/jobs/", json=job))

    async def find(self, job_id: str) -> RayJob | None:
        reply = await self._ask("GET", f"/api/jobs/{job_id}")
        if reply.status_code == 404 and "does not exist" in reply.text:  # and not a proxy's 404
            return None
        return RayJob(*self._read(reply, "status", "message"))

    async def logs(self, job_id: str) -> str:
        return self._read(await self._ask("GET", f"/api/jobs/{job_id}/logs"), "logs")[0]

    async def stop(self, job_id: str) -> None:
        self._check(await self._ask("POST", f"/api/jobs/{job_id}/stop"))

    async def _ask(self, method: str, path: str, **options: Any) -> httpx2.Response:
        try:
            return await self._client.request(method, path, **options)
        except httpx2.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise RunError(f"the Ray cluster {self._name} does not answer ({reason})") from None

    def _check(self, reply: httpx2.Response) -> None:
        if reply.status_code in (401, 403):
            fault = "refused the service's token" if self._has_token else "needs a token"
            raise RunError(f"the Ray cluster {self._name} {fault}; see its token_variable")
        if not reply.is_success:
            reason = reply.text.strip().rpartition("\n")[2][:_SHOWN_CHARACTERS]
            final = reply.status_code in (400, 413) and "already exists" not in reply.text
            error = RejectedError if final else RunError
            raise error(f"the Ray cluster {self._name} answered {reply.status_code} ({reason})")

    def _read(self, reply: httpx2.Response, *keys: str) -> list[str]:
        self._check(reply)
        try:
            document = reply.json()
            return [str(document[key] or "") for key in keys]
        except (ValueError, TypeError, KeyError):
            raise RunError(f"the address of the Ray cluster {self._name} is not Ray's dashboard") from None


def _keeping_folder_to_itself(job_id: str) -> str:
    """The variable that Ray gives a job's driver, less the folder, which its workers would inherit.

    Each node would delete the folder and unpack it anew, so nodes of one machine would lose each other's.
    """
    config = {"runtime_env": {}, "metadata": {"job_submission_id": job_id, "job_name": job_id}}
    return f"RAY_JOB_CONFIG_JSON_ENV_VAR={shlex.quote(json.dumps(config))}"
