"""Which tasks wait for which."""

from pytest import approx

from tests.cases import TINY, cluster, replica, task
from tests.cost.figures import TOKENS, estimate, trainer

NODE = cluster(("a", 4, {"price_per_hour": 36}), ("idle", 4, {"price_per_hour": 1000}))
MODELS = {"reward": TINY, "reference": TINY}


def on(gpu, **choices):
    return task(replica(256, gpu), **choices)


def end(span):
    return span.start_seconds + span.seconds


def test_tasks_on_one_gpu_take_turns():
    found = estimate(NODE, {"reward": on("a:0"), "reference": on("a:0")}, **MODELS)
    assert found.step_seconds == approx(
        sum(span.seconds for span in (*found.tasks.values(), *found.transfers))
    )


def test_forward_tasks_on_their_own_gpus_run_at_once():
    found = estimate(NODE, {"reward": on("a:1"), "reference": on("a:2")}, **MODELS).tasks
    assert found["reward"].start_seconds == found["reference"].start_seconds == found["rollout"].seconds
    assert found["actor_train"].start_seconds == max(end(found["reward"]), end(found["reference"]))


def test_the_given_order_holds_even_where_another_is_quicker():
    def step(**orders):
        tasks = {name: on("a:1", order=orders.get(name)) for name in MODELS}
        tasks |= {"critic_value": on("a:2"), "critic_train": task(trainer(256, "a:2", "a:3"))}
        tasks["actor_train"] = task(trainer(128, "a:0", micro_batch=16), trainer(128, "a:1", micro_batch=16))
        return estimate(NODE, tasks, algorithm="ppo", **MODELS)

    # The critic needs the reward and not the reference, so it can start sooner if the reward goes first.
    good, bad = step(reward=0, reference=1), step(reference=0, reward=1)
    assert bad.tasks["reward"].start_seconds == end(bad.tasks["reference"])
    assert step().step_seconds == good.step_seconds < bad.step_seconds


def test_async_takes_the_longer_of_rollout_and_the_rest_and_then_moves_the_weights():
    tasks = {"rollout": on("a:1")}
    sync, overlapped = estimate(NODE, tasks), estimate(NODE, tasks, mode="async")
    rollout, training = (sync.tasks[name].seconds for name in ("rollout", "actor_train"))
    assert sync.step_seconds == approx(rollout + training + sync.transfers[0].seconds)
    assert overlapped.step_seconds == approx(max(rollout, training) + sync.transfers[0].seconds)


def test_async_gains_nothing_on_shared_gpus():
    assert estimate(NODE, {}, mode="async").step_seconds == approx(estimate(NODE, {}).step_seconds)


def test_only_the_nodes_that_are_used_are_paid_for():
    found = estimate(NODE, {})
    assert found.price_per_step == approx(found.step_seconds / 100)
    assert found.tokens_per_second == approx(TOKENS / found.step_seconds)
    assert estimate(cluster(("a", 1)), {}).price_per_step is None
