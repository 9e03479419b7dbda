"""An example of each schema in the OpenAPI description. The figures in the responses only show the form."""

from typing import Any

_PLAN_ID, _RUN_ID = "5f0c1e9a7b2d4c86a3e1f4b7d9026c58", "c41d7e20b6a94f35a8d0e97b13f6a2c4"
_TIME = "2026-12-26T09:30:00.000Z"
_SPECS = {
    "cluster": {
        "nodes": [{"name": "a100", "gpu": "A100-SXM-40GB", "gpus": 1}, {"name": "l4", "gpu": "L4", "gpus": 1}]
    },
    "workload": {
        "algorithm": "grpo",
        "actor": "Qwen/Qwen3-0.6B",
        "reference": "none",
        "old_logprobs": "rollout",
        "prompts_per_step": 16,
        "responses_per_prompt": 4,
        "prompt_tokens": 128,
        "response_tokens": {"mean": 256, "max": 512},
    },
}
_TASKS = {
    task: {"replicas": [{"sequences": 64, "stages": [{"gpus": [gpu], "layers": 28}]}]}
    for task, gpu in {"rollout": "l4:0", "actor_train": "a100:0"}.items()
}
_SUMMARY = {
    "id": _PLAN_ID,
    "created_at": _TIME,
    "name": "GRPO on Qwen/Qwen3-0.6B",
    "cluster_name": None,
    "gpus": 2,
    "gpus_used": 2,
    "actor": "Qwen/Qwen3-0.6B",
    "algorithm": "grpo",
    "engine": "torch",
    "solver": "hybrid",
    "objective": "time",
    "step_seconds": 10.0,
    "price_per_step": None,
    "fits": "yes",
}

EXAMPLES: dict[str, Any] = {
    "PlanRequest": _SPECS | {"time_limit_seconds": 2},
    "PlanComparisonRequest": {"plan_id": _PLAN_ID, "time_limit_seconds": 1},
    "ExplanationRequest": {"plan_id": _PLAN_ID, "time_limit_seconds": 1},
    "ImportRequest": {"text": "GPU 0: NVIDIA L4 (UUID: GPU-0)", "node": "l4"},
    "ResumeRequest": {"steps": 200},
    "RunRequest": {"plan_id": _PLAN_ID, "ray_cluster": "lab", "steps": 100},
    "Plan": _SPECS | {"tasks": _TASKS},
    "PlanList": {"items": [_SUMMARY], "next_cursor": None},
    "Comparison": {"results": [{"solver": "hybrid", "step_seconds": 10.0, "gap": 0.1, "seconds": 1.0}]},
    "Job": {
        "id": "9b7e3d105c2a4e6f8d41a0c7b5f29e63",
        "kind": "plan",
        "state": "running",
        "created_at": _TIME,
        "progress": {"phase": "uniform", "evaluations": 100, "step_seconds": 10.0, "price_per_step": None},
        **dict.fromkeys(("name", "about_plan_id", "finished_at", "plan_id", "problem", "result")),
    },
    "Run": {
        "id": _RUN_ID,
        "plan_id": _PLAN_ID,
        "ray_cluster": "lab",
        "ray_job_id": f"hetrl-{_RUN_ID}",
        "folder": f"/shared/runs/{_RUN_ID}",
        "state": "running",
        "detail": None,
        "created_at": _TIME,
        "finished_at": None,
        "steps_done": 1,
        "steps_wanted": 100,
        "reachable": True,
        "predicted_step_seconds": 10.0,
        "replans": [],
        "model": None,
        "steps": [
            {
                "step": 1,
                "step_seconds": 10.0,
                "reward": 0.25,
                "task_seconds": {"rollout": 7, "actor_train": 3},
            }
        ],
        "logs": "Step   1/100  reward   0.250  response 256 tokens  10.0 s\n",
    },
    "Problem": {
        "type": "urn:hetrl:bad-input",
        "title": "Bad input",
        "status": 422,
        "detail": "cluster.nodes[0].gpus: -1 is too small; it must be at least 0",
        "field": "cluster.nodes[0].gpus",
    },
}
