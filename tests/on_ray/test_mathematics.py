"""A plan changes speed, never the mathematics: on the same experience it learns what one process does."""

import itertools
import re

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from pytest import approx
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import hetrl
from plain_loop import Padded, PlainLoop, Settings
from tests.cases import cluster, link, task
from tests.on_ray import probes
from tests.on_ray.plans import (
    ALONE,
    COPIED_HEADS,
    FULL,
    LEARNING,
    OPTIMIZER,
    PLAIN,
    SHAPES,
    STEPS,
    TENSOR,
    TENSOR_AND_STAGES,
    UNEVEN_SHARES,
    UNEVEN_STAGES,
    UPDATES,
    plain,
    plan_of,
    workload,
)
from tests.tiny_runs import STOPS, replica

pytestmark = pytest.mark.xdist_group("ray")

CACHE_BLOCK = 128  # tokens, in vLLM on a CPU
# The model, the trainers' layout, and that of the other tasks.
CASES = {
    "one device": ("tied-qwen3", plain(ALONE), ALONE),
    "uneven shares": ("llama", plain(UNEVEN_SHARES), SHAPES),
    "uneven stages": ("tied-llama", plain(UNEVEN_STAGES), TENSOR),
    "TP": ("qwen3", plain(TENSOR), UNEVEN_STAGES),
    "TP over more GPUs than KV heads": ("llama", plain(COPIED_HEADS), COPIED_HEADS),
    "TP with PP": ("tied-qwen3", plain(TENSOR_AND_STAGES), TENSOR),
    "replicas of different shapes": ("tied-qwen3", plain(SHAPES), TENSOR_AND_STAGES),
    "a sharded optimizer": (
        "llama",
        task(
            replica(9, "a:0 a:1", **OPTIMIZER),
            replica(4, "b:0 b:1", **OPTIMIZER),
            replica(2, "c:0=3 | c:1=1", **PLAIN),
            optimizer_on_cpu=True,
            offload=True,
        ),
        SHAPES | {"offload": True},
    ),
    "full sharding with TP and PP": (
        "tied-qwen3",
        task(
            replica(14, "a:0 a:1=3 | c:0=1", recompute=True, **FULL),
            replica(1, "b:0 b:1=3 | c:1=1", recompute=True, **FULL),
            offload=True,
        ),
        task(replica(12, "a:0", **FULL), replica(2, "b:0", **FULL), replica(1, "c:0", **FULL), offload=True),
    ),
    "two shard groups and streamed weights": (
        "tied-llama",
        task(
            *(
                replica(3, gpu, shard_group=int(gpu < "b:1"), **FULL)
                for gpu in ("a:0", "a:1", "b:0", "b:1", "c:0")
            ),
            weights_on_cpu=True,
        ),
        UNEVEN_STAGES | {"weights_on_cpu": True},
    ),
    "experts": (
        "experts",
        task(replica(14, "a:0 a:1=1 | c:0=3", **FULL), replica(1, "b:0 b:1=1 | c:1=3", **FULL)),
        task(replica(15, "a:0=2 | b:0=2")),
    ),
    "sequence parallelism": (
        "qwen3",
        task(replica(15, "a:0 a:1 b:0 b:1=3 | c:0 c:1=1", recompute=True, **FULL), sequence_parallel=2),
        task(replica(15, "a:0 a:1 b:0 b:1"), sequence_parallel=4),
    ),
}
# These are slow, with four ranks in every sum.
ONE_ALGORITHM = {
    "TP over more GPUs than KV heads": ["grpo"],
    "experts": ["grpo"],
    "sequence parallelism": ["ppo"],
}


def plain_loop(running):
    job, training = running.job, running.job.setup.training
    models = {
        name: (
            AutoModelForTokenClassification if definition.scores else AutoModelForCausalLM
        ).from_pretrained(definition.location, experts_implementation="eager")
        for name, definition in job.setup.definitions.items()
    }
    if lora := job.plan.workload.lora:
        config = LoraConfig(r=lora.rank, lora_alpha=lora.rank, target_modules="all-linear")
        models["actor"] = inject_adapter_in_model(config, models["actor"])
        load(models["actor"], running.weights("actor_train"))
    kind = torch.optim.SGD if training.optimizer == "sgd" else torch.optim.AdamW
    optimizers = {
        name: kind(models[name].parameters(), training.learning_rate, weight_decay=training.weight_decay)
        for name in models.keys() & {"actor", "critic"}
    }
    return PlainLoop(
        models, optimizers, Settings(3, UPDATES, max_gradient_norm=training.max_gradient_norm, **LEARNING)
    )


def trained_parameters(model):
    """By the engine's names."""
    return {name.replace(".default", ""): own for name, own in model.named_parameters() if own.requires_grad}


def snapshot(model, of=lambda parameter: parameter):
    return {name: of(parameter).detach().clone() for name, parameter in trained_parameters(model).items()}


def load(model, tensors):
    for name, parameter in trained_parameters(model).items():
        parameter.data.copy_(tensors[name])


def fused(tensors):
    """With each layer's experts in two tensors, as transformers holds them."""
    found = {name: tensor for name, tensor in tensors.items() if not re.search(r"experts\.\d", name)}
    for block in {name.partition(".experts.")[0] for name in tensors.keys() - found.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{block}.experts.{index}.{part}_proj.weight"] for index in range(6)])
            for part in ("gate", "up", "down")
        )
        found |= {
            f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1),
            f"{block}.experts.down_proj": down,
        }
    return found


def assert_close(found, expected, tolerance, rounding=lambda name: 0):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm() + rounding(name), name
        assert tensor.any() or "lora_A" in name, name  # which has no gradient while lora_B is zero


def padded_like(batch, rows):
    table = torch.zeros(batch.answered.shape)
    table[batch.answered] = torch.cat([torch.tensor(row) for row in rows])
    return table


def after_a_cached_prefix(loop, episode, versions):
    """Its first token's scores, if the weights changed after a sibling had put its prompt in vLLM's cache."""
    model, prompt = loop.models["actor"], torch.tensor([episode.prompt.tolist()])
    cached = (prompt.shape[1] - 1) // CACHE_BLOCK * CACHE_BLOCK
    for older, newer in itertools.combinations(versions if cached else (), 2):
        with torch.no_grad():
            load(model, older)
            cache = model(prompt[:, :cached], use_cache=True).cache
            load(model, newer)
            logits = model(prompt[:, cached:], cache=cache, use_cache=True).logits[0, -1]
        yield (logits / loop.settings.temperature).log_softmax(-1)[episode.response[0]]


def check(running, tolerance=1e-4, steps=None):
    """Gives the figures of each step."""
    job, loop = running.job, plain_loop(running)
    first, gradients = {name: snapshot(loop.models[name]) for name in loop.optimizers}, {}
    for name, optimizer in loop.optimizers.items():
        seen, model = gradients.setdefault(name, []), loop.models[name]
        optimizer.register_step_pre_hook(lambda *_, s=seen, m=model: s.append(snapshot(m, lambda p: p.grad)))
    running.workers.call(probes.record_gradients)

    history, drawn_by = [], {}
    for number in range(1, (steps or STEPS + job.asynchronous) + 1):
        episodes, figures, _ = running.step(number)
        batch = Padded(
            *([getattr(e, key).tolist() for e in episodes] for key in ("prompt", "response", "written"))
        )
        if not job.setup.environment:
            assert all(len(e.response) == 12 or e.response[-1] in STOPS for e in episodes)
            assert not any(token in STOPS for e in episodes for token in e.response[:-1])
        assert not batch.answered.all()

        drawn = padded_like(batch, [e.log_probabilities for e in episodes])
        drawn_by[number - 1], scored = snapshot(loop.models["actor"]), {}
        for age in range(max(0, number - 1 - job.plan.workload.staleness), number):
            load(loop.models["actor"], drawn_by[age])
            with torch.no_grad():
                scored[age] = loop.log_probabilities("actor", batch) * batch.answered
        if job.plan.workload.staleness > 1:  # weights may change after a response's first token
            for row, episode in enumerate(episodes):
                ages = range(episode.weights_step, number)
                scores = itertools.chain(
                    (scored[age][row, 0] for age in ages),
                    after_a_cached_prefix(loop, episode, [drawn_by[age] for age in ages]),
                )
                assert any(abs(drawn[row, 0] - own) <= tolerance for own in scores)
            load(loop.models["actor"], drawn_by[number - 1])
        else:  # those of the last step drew them, or in async those of the one before
            age = min(scored)
            assert {e.weights_step for e in episodes} == {age}
            assert_close({"drawn": drawn}, {"drawn": scored[age]}, tolerance)
            assert (drawn - scored[age]).abs().max() <= tolerance

        rewards = (
            loop.model_rewards(batch)
            if "reward" in loop.models
            else torch.tensor([e.reward for e in episodes])
        )
        old = None if "actor_logprob" in job.task_ranks else drawn
        losses = loop.learn(
            batch, rewards, old, stale=drawn if job.asynchronous or job.plan.workload.lora else None
        )
        expected = losses | {"reward": rewards.mean().item()}
        assert {name: figures[name] for name in expected} == approx(
            expected, rel=tolerance, abs=tolerance / 10
        )
        history.append(figures)
        trained = {name: running.weights(f"{name}_train") for name in first}
        for user in set(job.torch_tasks) & {"rollout", "actor_logprob", "critic_value"}:
            trainer = trained["critic" if user == "critic_value" else "actor"]
            assert all(torch.equal(tensor, trainer[name]) for name, tensor in running.weights(user).items())

    for name, before in first.items():
        for update, expected in enumerate(gradients[name]):
            found = running.workers.call(probes.gradients, f"{name}_train", update)
            assert_close(fused(running.whole(f"{name}_train", found, trained=True)), expected, tolerance)
        changes = [
            {key: after[key] - before[key] for key in before}
            for after in (fused(trained[name]), snapshot(loop.models[name]))
        ]
        # A lora_A changes so little at first that the last bit of one weight is over the tolerance.
        last_bits = {key: 2**-23 * own.abs().max() * ("lora_A" in key) for key, own in before.items()}
        assert_close(*changes, tolerance, last_bits.get)
    return history


@pytest.mark.parametrize(
    ("case", "algorithm"),
    [(case, each) for case in CASES for each in ONE_ALGORITHM.get(case, ("ppo", "grpo"))],
)
def test_it_learns_what_one_process_does(start, tmp_path, case, algorithm):
    kind, trainers, others = CASES[case]
    job = workload(tmp_path, kind, algorithm, training={"max_gradient_norm": 0.5})
    with start(plan_of(job, trainers, others)) as running:
        assert any(figures["actor_gradient_norm"] > 0.5 for figures in check(running))


@pytest.mark.parametrize("kind", ["qwen2", "mistral", "ministral", "smollm3"])
def test_so_does_each_other_kind_of_model_with_no_clipping(start, tmp_path, kind):
    job = workload(tmp_path, kind, "grpo", training={"max_gradient_norm": 1e9, "learning_rate": 0.1})
    with start(plan_of(job, plain(SHAPES), TENSOR_AND_STAGES)) as running:
        check(running)


@pytest.mark.parametrize(("algorithm", "old"), [("ppo", "recompute"), ("grpo", "rollout")])
def test_in_async_mode_it_learns_from_responses_one_step_old(start, tmp_path, algorithm, old):
    job = workload(tmp_path, "tied-qwen3", algorithm, mode="async", old_logprobs=old)
    apart = task(replica(15, "c:0 c:1"))
    with start(plan_of(job, plain(TENSOR_AND_STAGES), apart)) as running:
        assert [figures["rollout_weights_step"] for figures in check(running)] == [0, 0, 1]


def test_adamw_does_too(start, tmp_path):
    rates = {"learning_rate": 0.003, "critic_learning_rate": 0.003}
    job = workload(
        tmp_path, "tied-qwen3", "ppo", training={"optimizer": "adamw", "weight_decay": 0.1} | rates
    )
    with start(plan_of(job, CASES["a sharded optimizer"][1], TENSOR)) as running:
        check(
            running, tolerance=1e-3
        )  # it divides by each gradient, which magnifies the rounding of tiny ones


def mixed(memory_gib, regions, gbps):
    """Slow enough that dividing a tiny model pays."""
    figures = {"tflops": 1e-4, "memory_gbyte_s": 0.01, "memory_gib": memory_gib}
    nodes = cluster(
        *(
            (name, gpus, {"region": region, "gpu": name})
            for name, (gpus, region) in zip("abc", regions, strict=False)
        ),
        links=[link(*pair, gbps) for pair in itertools.combinations(sorted({r for _, r in regions}), 2)],
    )
    speeds = {name: figures | {"tflops": speed * 1e-4} for name, speed in zip("abc", (4, 1, 2), strict=True)}
    return nodes | {"gpu_types": speeds}


@pytest.mark.parametrize(
    ("nodes", "algorithm", "mode", "solver"),
    [
        (mixed(1, [(2, "r"), (2, "r")], 1), "grpo", "sync", "hybrid"),
        (mixed(1, [(2, "r"), (1, "s"), (2, "t")], 0.001), "ppo", "async", "hybrid"),
        (mixed(0.0009, [(2, "r"), (2, "r"), (2, "s")], 0.01), "ppo", "sync", "hybrid"),
        (mixed(0.0009, [(2, "r"), (2, "s")], 0.01), "grpo", "async", "grouped"),
        (mixed(0.0009, [(2, "r"), (2, "r")], 1), "grpo", "sync", "uniform"),
    ],
)
def test_the_solvers_own_plans_run_unedited(start, tmp_path, nodes, algorithm, mode, solver):
    job = workload(tmp_path, "tied-qwen3", algorithm, mode=mode)
    with start(hetrl.plan(nodes, job, solver=solver, evaluations=60)) as running:
        assert len(running.job.gpus) > 1
        check(running)
