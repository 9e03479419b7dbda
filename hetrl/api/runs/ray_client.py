"""A client of Ray's Jobs API. Ray's own would block, and would need Ray here at the cluster's version."""

import json
import shlex
from typing import Any, NamedTuple

import httpx2

from hetrl.api.config import RayCluster
from hetrl.errors import RunError

_TIMEOUT = httpx2.Timeout(60, connect=5)  # a submission waits for the head's agent
_PING_SECONDS = 5
_SHOWN_CHARACTERS = 300
# Ray's monitor can outlive a job's record, and then writes it anew as FAILED, with this for its entrypoint.
_LOST_ENTRYPOINT = "Entrypoint not found."
_WHICH_PORT = "give its address the dashboard's port, 8265 by default, and not the 6379 that nodes join"


class JobRejectedError(RunError):
    """Ray refused the request, and a retry would not help."""


class RayJob(NamedTuple):
    status: str  # PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED
    message: str
    exit_code: int | None
    is_forgotten: bool  # Ray had the job, but its status says nothing of how it ended


class RayClient:
    """Each call raises `RunError` if the cluster does not do as it is asked."""

    def __init__(self, name: str, cluster: RayCluster) -> None:
        self._name, self._has_token = f"the Ray cluster {name} at {cluster.address}", bool(cluster.token)
        headers = {"Authorization": f"Bearer {cluster.token}"} if cluster.token else {}
        # A proxy for the outside would be sent the token, and rarely reaches a cluster.
        self._client = httpx2.AsyncClient(
            base_url=cluster.address, headers=headers, timeout=_TIMEOUT, trust_env=False
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def ping(self) -> None:
        self._fields(await self._request("GET", "/api/version", timeout=_PING_SECONDS), "ray_version")

    async def submit(self, job_id: str, entrypoint: str, package: bytes) -> None:
        """`package` is a zip of the folder in which it starts. Ray refuses a second job with the same id."""
        if package:
            self._check(await self._request("PUT", f"/api/packages/gcs/{job_id}.zip", content=package))
        environment = {"working_dir": f"gcs://{job_id}.zip"} if package else {}
        command = f"{_without_working_dir(job_id)} {entrypoint}"
        job = {"submission_id": job_id, "entrypoint": command, "runtime_env": environment}
        self._check(await self._request("POST", "/api/jobs/", json=job))

    async def find(self, job_id: str) -> RayJob | None:
        response = await self._request("GET", f"/api/jobs/{job_id}")
        if response.status_code == 404 and "does not exist" in response.text:  # and not a proxy's 404
            return None
        status, message = self._fields(response, "status", "message")
        job = response.json()
        return RayJob(status, message, job.get("driver_exit_code"), job.get("entrypoint") == _LOST_ENTRYPOINT)

    async def logs(self, job_id: str) -> str:
        return self._fields(await self._request("GET", f"/api/jobs/{job_id}/logs"), "logs")[0]

    async def stop(self, job_id: str) -> None:
        self._check(await self._request("POST", f"/api/jobs/{job_id}/stop"))

    async def _request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        try:
            return await self._client.request(method, path, **options)
        except httpx2.HTTPError as error:
            if (reason := str(error) or type(error).__name__).startswith("illegal "):
                raise RunError(f"{self._name} does not answer in HTTP; {_WHICH_PORT}") from None
            remedy = "see that Ray's head is up there, with a dashboard that this machine can reach"
            raise RunError(f"{self._name} does not answer ({reason}); {remedy}") from None

    def _check(self, response: httpx2.Response) -> None:
        if response.status_code in (401, 403):
            fault = "refused the service's token" if self._has_token else "needs a token"
            raise RunError(f"{self._name} {fault}; name the variable that holds it as token_variable")
        if not response.is_success:
            reason = response.text.strip().rpartition("\n")[2][:_SHOWN_CHARACTERS]
            final = response.status_code in (400, 413) and "already exists" not in response.text
            error = JobRejectedError if final else RunError
            raise error(f"{self._name} answered {response.status_code} ({reason})")

    def _fields(self, response: httpx2.Response, *keys: str) -> list[str]:
        self._check(response)
        try:
            document = response.json()
            return [str(document[key] or "") for key in keys]
        except (ValueError, TypeError, KeyError):
            raise RunError(f"{self._name} is not Ray's dashboard; {_WHICH_PORT}") from None


def _without_working_dir(job_id: str) -> str:
    """Override the job config that Ray gives the driver, so that its workers inherit no `working_dir`.

    Each node would delete the folder and unpack it anew, so nodes of one machine would lose each other's.
    """
    config = {"runtime_env": {}, "metadata": {"job_submission_id": job_id, "job_name": job_id}}
    return f"RAY_JOB_CONFIG_JSON_ENV_VAR={shlex.quote(json.dumps(config))}"
