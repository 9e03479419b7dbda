import json
import re
import shlex
from threading import Event

import pytest

import hetrl
from hetrl.api import limits
from hetrl.api.config import Config
from hetrl.api.runs import follower
from hetrl.backends.verl.export import export
from hetrl.spec.load import load_plan
from tests.api.serving import QUICK, TRAINABLE, in_process, problem, reaching, until

# What Ray 2 writes if a job is deleted before its monitor has seen it end.
REWRITTEN = {
    "status": "FAILED",
    "message": "Job supervisor actor died",
    "entrypoint": "Entrypoint not found.",
    "logs": "",
}


@pytest.fixture(scope="module")
def client(tmp_path_factory, config):
    with in_process(tmp_path_factory.mktemp("data"), config=config) as client:
        yield client


@pytest.fixture(scope="module")
def plan(client):
    return client.post("/v1/plans", json=TRAINABLE).json()


@pytest.fixture
def ray(mock_ray, client):
    yield mock_ray
    mock_ray.stop_all(client)


def accepted(client, plan, **more):
    reply = client.post("/v1/runs", json={"plan_id": plan["id"], **more})
    assert (reply.status_code, reply.json()["state"]) == (202, "pending")
    return reply.headers["location"], reply.json()["ray_job_id"]


def submitted(client, plan, ray, **more):
    path, job_id = accepted(client, plan, **more)
    until(lambda: job_id in ray.jobs)
    ray.step(job_id, 1)
    reaching(client, path, "running")
    return path, job_id


def test_a_run_applies_its_plan_and_is_followed_to_its_end(client, plan, ray):
    path, job_id = submitted(client, plan, ray, steps=3, ray_cluster="lab")
    run, command = client.get(path).json(), shlex.split(ray.jobs[job_id]["entrypoint"])
    assert command[1:6] == ["python", "-m", "hetrl", "apply", "plan.json"]
    assert command[command.index("-o") + 1] == run["folder"] == f"/shared/it's runs/{run['id']}"
    assert command[-2:] == ["--steps", "3"]
    assert load_plan(ray.plan_of(job_id)) == load_plan(plan)
    assert ray.tokens == {"Bearer the-token-of-the-ray-cluster"}

    ray.step(job_id, 2)
    ray.step(job_id, 3, reward=0.75)
    ray.jobs[job_id] |= {
        "logs": ray.jobs[job_id]["logs"] + "the-token-of-the-ray-cluster",
        "status": "SUCCEEDED",
    }
    run = reaching(client, path, "succeeded")
    assert [(step["step"], step["reward"]) for step in run["steps"]] == [(1, 0.5), (2, 0.5), (3, 0.75)]
    assert run["logs"] == "Step 1  reward 0.500\nStep 2  reward 0.500\nStep 3  reward 0.750\n[secret]"
    assert client.get(f"{path}?after_step=2").json()["steps"] == run["steps"][2:]
    assert client.get("/v1/runs?limit=1").json()["items"][0].items() < run.items()
    assert client.delete(path).json() == run


def test_steps_after_a_checkpoint_are_taken_back_when_a_run_returns_to_it(client, plan, ray):
    path, job_id = submitted(client, plan, ray)
    for step, reward in ((2, 0.1), (3, 0.1), (2, 0.9)):
        ray.step(job_id, step, reward)
    until(lambda: [step["reward"] for step in client.get(path).json()["steps"]] == [0.5, 0.9])
    assert client.get(path).json().items() >= {"steps_done": 2, "steps_wanted": 60}.items()


def test_only_the_end_of_a_long_log_is_kept(client, plan, ray):
    path, job_id = submitted(client, plan, ray)
    ray.jobs[job_id] |= {"logs": "a line\n" * 50_000 + "the end\n", "status": "SUCCEEDED"}
    logs = reaching(client, path, "succeeded")["logs"]
    assert (len(logs), logs[-8:]) == (limits.LOG_CHARACTERS, "the end\n")


@pytest.mark.parametrize(
    ("logs", "code", "detail"),
    [
        ("Error: of a reward\nError: too few GPUs\n  fast has 0\nbye\n", 4, "too few GPUs\n  fast has 0"),
        ("Error: of a reward\n", 137, "It ended"),
        ("Error: of a reward\nStep 2\n", None, "It ended"),
        ("", 127, "It ended"),
    ],
)
def test_a_failed_run_says_why(client, plan, ray, logs, code, detail):
    path, job_id = submitted(client, plan, ray)
    ending = {"status": "FAILED", "message": "It ended, last available logs: ...", "driver_exit_code": code}
    ray.jobs[job_id] |= ending | {"logs": ray.jobs[job_id]["logs"] + logs}
    assert reaching(client, path, "failed")["detail"] == detail


@pytest.mark.parametrize("status", ["SUCCEEDED", "FAILED"])
@pytest.mark.parametrize("left", [None, REWRITTEN], ids=["gone", "rewritten"])
def test_a_run_that_ray_has_forgotten_is_read_from_its_folder_and_not_started_again(
    client, plan, ray, status, left
):
    path, job_id = submitted(client, plan, ray, steps=3)
    if left:
        ray.jobs[job_id] = left
    else:
        del ray.jobs[job_id]
    recount = until(lambda: ray.jobs.get(f"{job_id}-recount"))
    assert shlex.split(recount["entrypoint"])[-4:] == [
        "recount",
        client.get(path).json()["folder"],
        "--steps",
        "3",
    ]
    for step in (1, 2, 3):
        ray.step(recount["submission_id"], step)
    recount["status"] = status
    run = reaching(client, path, status.lower())
    assert (run["steps_done"], run["model"]) == (
        3,
        f"{run['folder']}/model" if status == "SUCCEEDED" else None,
    )
    assert ray.jobs.get(job_id) is left


def test_runs_take_the_same_gpus_in_turn_and_say_for_what_they_wait(client, plan, ray):
    first, first_job = submitted(client, plan, ray)
    (second, second_job), (dropped, dropped_job), (last, last_job) = (
        accepted(client, plan) for _ in range(3)
    )
    assert (
        f"until the run {first.rpartition('/')[2]} has ended, and then for 2 more runs"
        in client.get(last).json()["detail"]
    )
    assert re.search(r"waits for \d GPUs? on fast", client.get(second).json()["detail"])
    elsewhere = json.loads(json.dumps(TRAINABLE).replace('"fast"', '"a"').replace('"slow"', '"b"'))
    submitted(client, client.post("/v1/plans", json=elsewhere).json(), ray)
    client.delete(dropped)
    reaching(client, dropped, "cancelled")
    assert second_job not in ray.jobs

    ray.jobs[first_job]["status"] = "SUCCEEDED"
    until(lambda: second_job in ray.jobs and not client.get(second).json()["detail"])
    until(lambda: second.rpartition("/")[2] in client.get(last).json()["detail"])
    assert not {dropped_job, last_job} & ray.jobs.keys()


def test_a_run_is_pending_while_another_program_has_its_gpus(client, plan, ray):
    path, job_id = accepted(client, plan)
    assert "--queue" in until(lambda: ray.jobs.get(job_id))["entrypoint"]
    ray.event(job_id, "waiting", "fast: 0 of 1 are free")
    assert until(lambda: reaching(client, path, "pending")["detail"]) == "it waits for fast: 0 of 1 are free"
    ray.failing = ("GET",)
    until(lambda: not client.get(path).json()["reachable"])
    ray.failing = ()
    until(lambda: client.get(path).json()["reachable"])
    assert client.get(path).json()["detail"] == "it waits for fast: 0 of 1 are free"
    ray.event(job_id, "started")
    assert reaching(client, path, "running").items() >= {"detail": None, "logs": ""}.items()


def test_an_ended_run_resumes_in_its_folder_though_its_plan_is_gone(client, ray):
    plan = client.post("/v1/plans", json=TRAINABLE).json()
    path, job_id = submitted(client, plan, ray, steps=3)
    assert "running" in problem(client.post(f"{path}/resume"), 409)["detail"]
    client.delete(f"/v1/plans/{plan['id']}")
    ray.jobs[job_id]["status"] = "FAILED"
    folder = reaching(client, path, "failed")["folder"]
    for body, steps in ((None, "3"), ({"steps": 9}, "9")):
        run = client.post(f"{path}/resume", json=body).json()
        assert (run["state"], run["finished_at"], run["steps_wanted"]) == ("pending", None, int(steps))
        job = until(lambda run=run: ray.jobs.get(run["ray_job_id"]))
        command = shlex.split(job["entrypoint"])
        assert (command[command.index("-o") + 1], command[-1]) == (folder, steps)
        ray.step(run["ray_job_id"], 2)
        job["status"] = "SUCCEEDED"
        assert [step["step"] for step in reaching(client, path, "succeeded")["steps"]] == [1, 2]
    problem(client.post("/v1/runs/none/resume"), 404)
    assert problem(client.post(f"{path}/resume", json={"steps": 0}), 422)["field"] == "steps"


def test_the_plan_that_replaces_a_lost_node_is_stored_without_the_clusters_paths(client, plan, ray):
    path, job_id = submitted(client, plan, ray)
    workload = plan["workload"] | {"training": {"data": "/shared/hidden"}}
    smaller = hetrl.plan(
        plan["cluster"] | {"nodes": plan["cluster"]["nodes"][1:], "links": []}, workload, evaluations=5
    )
    ray.event(job_id, "replanned", "It lost fast.", smaller.to_dict())
    [replan] = until(lambda: client.get(path).json()["replans"])
    assert (replan["after_step"], replan["reason"]) == (1, "It lost fast.")
    stored = client.get(f"/v1/plans/{replan['plan_id']}").json()
    assert (stored["tasks"], stored["workload"]) == (smaller.to_dict()["tasks"], plan["workload"])
    predicted = client.get(path).json()["predicted_step_seconds"]
    assert predicted == smaller.estimate.step_seconds > plan["estimate"]["step_seconds"]


def test_an_environment_must_be_one_of_the_services(client, ray):
    def planned(environment):
        turns = {"turns": {"mean": 2, "max": 2}, "training": {"environment": environment}}
        return client.post("/v1/plans", json=TRAINABLE | {"workload": TRAINABLE["workload"] | turns}).json()

    refusal = problem(client.post("/v1/runs", json={"plan_id": planned("os:system")["id"]}), 422)
    assert refusal["field"].endswith("training.environment")
    _, job_id = submitted(client, planned("shell"), ray)
    assert ray.plan_of(job_id)["workload"]["training"]["environment"] == "/shared/tools.py:step"


def test_while_ray_is_away_a_run_waits_and_so_does_its_cancelling(client, plan, ray):
    path, job_id = submitted(client, plan, ray)
    ray.failing = ("GET", "POST")
    assert "out of order" in until(lambda: client.get(path).json()["detail"])
    assert not client.get("/v1/runs").json()["items"][0]["reachable"]
    assert problem(client.post("/v1/runs", json={"plan_id": plan["id"]}), 503)["type"] == "urn:hetrl:no-ray"
    assert client.delete(path).json()["state"] == "cancelling"
    ray.failing = ()
    assert reaching(client, path, "cancelled")["detail"] is None
    assert ray.jobs[job_id]["status"] == "STOPPED"


def test_a_token_that_ray_refuses_or_misses_is_named(client, plan, ray, tmp_path):
    def refusal(client, plan):
        return problem(client.post("/v1/runs", json={"plan_id": plan["id"]}), 503)["detail"]

    ray.failing, ray.fault = ("GET",), 401
    assert f"lab at {ray.address} refused the service's token" in refusal(client, plan)
    tokenless = Config(ray_clusters={"lab": {"address": ray.address, "runs_folder": "/runs"}})
    with in_process(tmp_path, config=tokenless) as other:
        assert "needs a token" in refusal(other, other.post("/v1/plans", json=TRAINABLE).json())
    ray.tokens.discard(None)


def test_a_run_that_ray_never_took_can_be_cancelled(client, plan, ray):
    ray.failing = ("POST",)
    path, job_id = accepted(client, plan)
    until(lambda: client.get(path).json()["detail"])
    client.delete(path)
    reaching(client, path, "cancelled")
    assert job_id not in ray.jobs


def test_a_submission_that_lands_after_the_cancelling_is_stopped(client, plan, ray, monkeypatch):
    monkeypatch.setattr(follower, "_MAX_RETRIES", 10**6)
    ray.failing = ("POST",)
    path, job_id = accepted(client, plan)
    until(lambda: client.get(path).json()["detail"])
    client.delete(path)
    seen = ray.asked[f"GET /api/jobs/{job_id}"]
    until(lambda: ray.asked[f"GET /api/jobs/{job_id}"] > seen + 2 or client.get(path).json()["finished_at"])
    ray.failing, ray.jobs[job_id] = (), {"status": "PENDING", "message": "", "logs": ""}
    reaching(client, path, "cancelled")
    assert ray.jobs[job_id]["status"] == "STOPPED"


def test_a_run_that_ray_rejects_fails(client, plan, ray):
    ray.failing, ray.fault = ("POST",), 400
    assert "answered 400" in reaching(client, accepted(client, plan)[0], "failed")["detail"]


def test_a_run_ends_though_its_log_is_lost(client, plan, ray):
    path, job_id = submitted(client, plan, ray)
    ray.failing = (f"GET /api/jobs/{job_id}/logs",)
    ray.jobs[job_id] |= {"status": "FAILED", "message": "The node died"}
    assert reaching(client, path, "failed")["detail"].startswith("The node died; Ray could not give the end")


@pytest.mark.parametrize("is_gone", [False, True])
def test_force_ends_a_run_whether_or_not_its_cluster_answers(client, plan, ray, is_gone):
    path, job_id = submitted(client, plan, ray)
    ray.failing = ("GET", "POST") if is_gone else ()
    run = client.delete(f"{path}?force=true").json()
    assert (run["state"], "stop it there" in (run["detail"] or "")) == ("cancelled", is_gone)
    assert ray.jobs[job_id]["status"] == ("RUNNING" if is_gone else "STOPPED")


def test_data_with_nothing_to_score_it_is_refused(client):
    workload = TRAINABLE["workload"] | {"training": {"data": "gsm8k"}}
    plan = client.post("/v1/plans", json=TRAINABLE | {"workload": workload}).json()
    refusal = problem(client.post("/v1/runs", json={"plan_id": plan["id"]}), 422)
    assert refusal["field"].endswith("training.reward_function")


def test_a_restart_takes_up_each_run_where_it_was(tmp_path, config, ray):
    with in_process(tmp_path, config=config) as client:
        plan = client.post("/v1/plans", json=TRAINABLE).json()
        ending, ended_job = submitted(client, plan, ray)
        ray.failing = ("POST",)
        unsent, unsent_job = accepted(client, plan)
    ray.failing = ()
    ray.step(ended_job, 2)
    ray.jobs[ended_job]["status"] = "SUCCEEDED"
    with in_process(tmp_path, config=Config()) as client:
        until(
            lambda: "no longer in the service's configuration" in (client.get(ending).json()["detail"] or "")
        )
        assert "--config" in problem(client.post("/v1/runs", json={"plan_id": plan["id"]}), 422)["detail"]
    with in_process(tmp_path, config=config) as client:
        assert [step["step"] for step in reaching(client, ending, "succeeded")["steps"]] == [1, 2]
        until(lambda: unsent_job in ray.jobs and not client.get(unsent).json()["detail"])


def test_retries_with_one_key_make_one_run(client, plan, ray):
    request, key = {"plan_id": plan["id"], "steps": 2}, {"Idempotency-Key": "once"}
    first = client.post("/v1/runs", json=request, headers=key)
    ray.failing = ("GET",)
    assert client.post("/v1/runs", json=request, headers=key).json()["id"] == first.json()["id"]
    reply = client.post("/v1/runs", json=request | {"steps": 3}, headers=key)
    assert problem(reply, 422)["field"] == "Idempotency-Key"


def test_unfinished_runs_are_limited(client, plan, ray, monkeypatch):
    submitted(client, plan, ray)
    monkeypatch.setattr(limits, "ACTIVE_RUNS", 1)
    problem(client.post("/v1/runs", json={"plan_id": plan["id"]}), 429)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"plan_id": "none"}, "plan_id"),
        ({"plan_id": None}, "plan_id"),
        ({"steps": 0}, "steps"),
        ({"steps": "1; true"}, "steps"),
        ({"ray_cluster": "other"}, "ray_cluster"),
        ({"entrypoint": "true"}, "entrypoint"),
    ],
)
def test_a_mistake_names_its_field(client, plan, change, field):
    assert problem(client.post("/v1/runs", json={"plan_id": plan["id"]} | change), 422)["field"] == field


def test_a_request_cannot_give_a_ray_address(client, plan, ray):
    reply = client.post("/v1/runs", json={"plan_id": plan["id"], "ray_cluster": ray.address})
    assert "use 'lab'" in problem(reply, 422)["detail"]


def test_a_run_of_verl_saves_its_checkpoints_in_its_own_folder(client, ray):
    workload = QUICK["workload"] | {"engine": "verl-fsdp", "training": {"data": "gsm8k"}}
    plan = client.post("/v1/plans", json=QUICK | {"workload": workload}).json()
    path, job_id = submitted(client, plan, ray)
    command = shlex.split(ray.jobs[job_id]["entrypoint"])
    assert command[command.index("--python") + 1] == "/opt/verl/bin/python"
    assert command[command.index("-o") + 1] == client.get(path).json()["folder"]
    assert "--" not in command
    assert "trainer.save_freq=10" in export(load_plan(ray.plan_of(job_id))).overrides


def test_a_resumed_run_does_not_fail_for_the_last_ones_reason(client, plan, ray):
    path, job_id = submitted(client, plan, ray)
    ray.jobs[job_id] |= {"logs": ray.jobs[job_id]["logs"] + "Error: a full disk\n", "status": "FAILED"}
    assert reaching(client, path, "failed")["detail"] == "a full disk"
    job_id = client.post(f"{path}/resume").json()["ray_job_id"]
    until(lambda: ray.jobs.get(job_id)).update(status="FAILED", message="Its node died")
    assert reaching(client, path, "failed")["detail"] == "Its node died"


def test_a_job_that_lands_after_a_forced_end_is_stopped(client, plan, ray, monkeypatch):
    uploading, ended, answer = Event(), Event(), ray.answer

    def slowly(method, *request):
        if method == "PUT":
            uploading.set()
            ended.wait()
        return answer(method, *request)

    monkeypatch.setattr(ray, "answer", slowly)
    path, job_id = accepted(client, plan)
    uploading.wait()
    assert client.delete(f"{path}?force=true").json()["state"] == "cancelled"
    ended.set()
    until(lambda: ray.jobs.get(job_id, {}).get("status") == "STOPPED")
