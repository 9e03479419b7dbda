"""Layouts of a step of 15 sequences, and a workload for them."""

from tests.cases import task
from tests.tiny_runs import replica, save_model, save_task, typed_plan

STEPS, UPDATES, RATE = 2, 2, 0.7
LEARNING = {
    "temperature": 0.8,
    "kl_coefficient": 0.05,
    "value_clip": 0.2,
    "discount": 0.97,
    "gae_lambda": 0.9,
}
FULL, OPTIMIZER = {"sharding": "full"}, {"sharding": "optimizer"}
PLAIN = {"sharding": "none", "recompute": False}

ALONE = task(replica(15, "a:0"))
UNEVEN_SHARES = task(replica(10, "a:0"), replica(4, "b:0"), replica(1, "c:1"))
UNEVEN_STAGES = task(replica(15, "c:0=1 | a:1=2 | b:0=1"))
TENSOR = task(replica(15, "a:0 a:1"))
COPIED_HEADS = task(replica(15, "a:0 a:1 b:0 b:1"))
TENSOR_AND_STAGES = task(replica(15, "b:1 b:0=3 | a:0 a:1=1"))
SHAPES = task(replica(8, "a:0 a:1=1 | b:0=3"), replica(5, "b:1=2 | c:0=2"), replica(2, "c:1"))


def plain(given):
    return given | {"replicas": [each | PLAIN for each in given["replicas"]]}


def for_rollout(layout):
    kept = ("sequences", "stages", "micro_batch")
    replicas = [{key: each[key] for key in kept} | {"micro_batch": 9} for each in layout["replicas"]]
    return layout | {"replicas": replicas}


def workload(folder, kind, algorithm, **changes):
    models = {
        "actor": save_model(folder / "actor", kind),
        "reference": save_model(folder / "reference", kind, 1),
    }
    training = (
        save_task(folder)
        | LEARNING
        | {"optimizer": "sgd", "learning_rate": RATE, "critic_learning_rate": RATE}
    )
    if algorithm == "ppo":
        models["critic"] = save_model(folder / "critic", kind, 2, scores=True)
        models["reward"] = save_model(folder / "reward", kind, 3, scores=True)
        del training["reward_function"]
    sizes = {
        "prompts_per_step": 5,
        "responses_per_prompt": 3,
        "updates_per_step": UPDATES,
        "precision": "fp32",
    }
    lengths = {"prompt_tokens": {"mean": 16, "max": 70}, "response_tokens": {"mean": 7, "max": 12}}
    return (
        {"algorithm": algorithm, "training": training | changes.pop("training", {})}
        | models
        | sizes
        | lengths
        | changes
    )


def plan_of(job, trainers, others):
    rollout = for_rollout(ALONE if "sequence_parallel" in others else others)
    trained = {"actor_train": trainers, "critic_train": trainers}
    return typed_plan(job, rollout=rollout, others=others, **trained)
