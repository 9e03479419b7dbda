"""Small jobs for verl, which between them have every kind of plan."""

import hetrl
from tests.cases import link

_PRICED = {"price_per_hour": 8, "nic_gbps": 100, "host_memory_gib": 1024}
CLUSTERS = {
    "alike": {"nodes": [{"name": "h", "count": 2, "gpu": "H100-SXM", "gpus": 4} | _PRICED]},
    "uneven": {
        "nodes": [
            {"name": "big", "gpu": "A100-SXM-80GB", "gpus": 8} | _PRICED,
            {"name": "small", "gpu": "A100-SXM-80GB", "gpus": 4} | _PRICED,
            {"name": "desk", "gpu": ["L40S", "L4"]} | _PRICED,
        ]
    },
    "apart": {
        "nodes": [
            {"name": "h", "gpu": "H100-SXM", "gpus": 4, "region": "east"} | _PRICED,
            {"name": "l", "count": 2, "gpu": "L40S", "gpus": 4, "region": "west"} | _PRICED,
        ],
        "links": [link("east", "west", 10)],
    },
}


def job(**changes):
    return {
        "algorithm": "grpo",
        "engine": "verl",
        "actor": "Qwen/Qwen3-1.7B",
        "prompts_per_step": 96,
        "responses_per_prompt": 4,
        "updates_per_step": 2,
        "prompt_tokens": {"mean": 200, "max": 512},
        "response_tokens": {"mean": 700, "max": 2048},
    } | changes


def with_divided_experts(plan):
    """Rollout as one engine, of replicas with two GPUs each."""
    typed = plan.to_dict()
    gpus = [gpu for replica in plan.tasks["rollout"].replicas for gpu in replica.gpus]
    count, layers = len(gpus) // 2, plan.workload.models["rollout"].layers
    stages = ([{"gpus": gpus[2 * at : 2 * at + 2], "layers": layers}] for at in range(count))
    replicas = [{"sequences": plan.workload.sequences // count, "stages": own} for own in stages]
    typed["tasks"]["rollout"] = {"expert_parallel": count, "replicas": replicas}
    return hetrl.evaluate(typed)
