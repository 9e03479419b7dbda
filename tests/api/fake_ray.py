"""Ray's Jobs API on loopback, with jobs that do what a test tells them. test_real_ray.py has the real one."""

import io
import json
import zipfile
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from hetrl.spec.metrics import EVENT_MARK, STEP_MARK


class FakeRay(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.jobs, self.packages, self.tokens = {}, {}, set()
        self.failing = ()  # the starts of "METHOD /path" that get a `fault`
        self.fault, self.asked = 500, Counter()

    def plan_of(self, job_id):
        package = self.packages[self.jobs[job_id]["runtime_env"]["working_dir"].removeprefix("gcs://")]
        return json.loads(zipfile.ZipFile(io.BytesIO(package)).read("plan.json"))

    def step(self, job_id, step, reward=0.5, seconds=1.0):
        record = {"step": step, "reward": reward, "step_seconds": seconds, "device": "cpu"}
        record["task_seconds"] = {"rollout": 0.7 * seconds, "actor_train": 0.3 * seconds}
        self.jobs[job_id]["logs"] += f"Step {step}  reward {reward:.3f}\n{STEP_MARK}{json.dumps(record)}\n"
        self.jobs[job_id]["status"] = "RUNNING"

    def event(self, job_id, kind, text="", plan=None):
        event = {"kind": kind, "text": text, "plan": plan and json.dumps(plan)}
        self.jobs[job_id]["logs"] += f"{EVENT_MARK}{json.dumps(event)}\n"
        self.jobs[job_id]["status"] = "RUNNING"

    def stop_all(self, client):
        """The service's runs too, or the next would queue behind them."""
        self.failing, self.fault = (), 500
        for run in client.get("/v1/runs").json()["items"]:
            client.delete(f"/v1/runs/{run['id']}?force=true")

    def answer(self, method, path, body):
        self.asked[f"{method} {path}"] += 1
        if f"{method} {path}".startswith(self.failing):
            return self.fault, "Traceback\nRuntimeError: out of order"
        match method, *path.strip("/").split("/")[1:]:
            case "GET", "version":
                return 200, {"ray_version": "2.61.0"}
            case "PUT", "packages", "gcs", name:
                self.packages[name] = body
                return 200, ""
            case "POST", "jobs" if (job := json.loads(body))["submission_id"] not in self.jobs:
                self.jobs[job["submission_id"]] = job | {"status": "PENDING", "message": "", "logs": ""}
                return 200, {"submission_id": job["submission_id"]}
            case "POST", "jobs":
                self.asked["again"] += 1
                return 400, "ValueError: Job with this submission_id already exists."
            case _, "jobs", job_id, *_ if job_id not in self.jobs:
                return 404, f"Job {job_id} does not exist"
            case "GET", "jobs", job_id, *_:
                return 200, self.jobs[job_id]
            case "POST", "jobs", job_id, "stop":
                self.jobs[job_id]["status"] = "STOPPED"
                return 200, {"stopped": True}
        return 404, "404: Not Found"


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        self.server.tokens.add(self.headers["Authorization"])
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, answer = self.server.answer(self.command, self.path, body)
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = _handle  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def fake_ray():
    with FakeRay() as ray:
        Thread(target=ray.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield ray
        finally:
            ray.shutdown()
