import pytest
from pytest import approx

import hetrl
from hetrl.errors import InputError
from hetrl.profiler.cluster_file import cluster_data
from hetrl.profiler.log_comparison import compare_with_logs, logged_workload
from hetrl.spec.load import load_plan, load_workload
from tests.cases import TINY, cluster, link, replica, task
from tests.profiler.logs import lengths, plan, run

KEYS = {"rollout": "gen", "actor_logprob": "old_log_prob", "reference": "ref", "reward": "reward"}
KEYS |= {"actor_train": "update_actor"}
CLOSE = 0.005


def times_of(typed, factor=2, rest=1.0, move="update_weights", **changes):
    """What verl would log, were every phase `factor` times as slow as predicted."""
    estimate = hetrl.evaluate(typed).estimate
    times = {KEYS[name]: factor * span.seconds for name, span in estimate.tasks.items()}
    times[move] = factor * sum(each.seconds for each in estimate.transfers if each.name != "other")
    times = {key: value for key, value in (times | changes).items() if value is not None}
    return times | {"step": sum(times.values()) + rest}


@pytest.fixture
def compare(saved):
    return lambda typed, *log: compare_with_logs(load_plan(typed), [saved(run(*log))])


def factors(comparison):
    return {name: found["round"] for name, found in comparison.cluster.corrections.tasks.items()}


def other_seconds(comparison):
    return comparison.cluster.corrections.other_seconds


@pytest.mark.parametrize("engine", ["torch", "verl", "verl-fsdp", "verl-megatron"])
def test_the_corrected_cluster_predicts_what_was_logged(compare, engine):
    typed = hetrl.evaluate(plan(engine=engine, reference=TINY, reward=TINY)).to_dict()
    found = compare(typed, times := times_of(typed))
    estimate = hetrl.evaluate(typed | {"cluster": cluster_data(found.cluster)}).estimate
    for name, span in estimate.tasks.items():
        assert span.seconds == approx(times[KEYS[name]], CLOSE)
    assert estimate.step_seconds == approx(times["step"], CLOSE)
    assert found.cluster.corrections.weight_move == approx(2, 0.01)  # time on links is not scaled
    assert other_seconds(found) == approx(1)
    assert not found.warnings


def test_reshard_is_taken_out_of_gen(compare):
    times = times_of(plan(), move="reshard")
    found = compare(plan(), times | {"gen": times["gen"] + times["reshard"]})
    measured = {row.name: row.measured for row in found.phases}
    assert (measured["rollout"], measured["weight_move"]) == approx((times["gen"], times["reshard"]))
    assert other_seconds(found) == approx(1)


@pytest.mark.parametrize("rest", [0, 5])
def test_a_move_that_is_not_timed_is_counted_once(compare, rest):
    found = compare(plan(), times_of(plan(), rest=rest, update_weights=None))
    assert found.step.corrected == approx(found.step.measured, abs=0.05)
    assert found.other.measured == approx(rest)
    assert found.cluster.corrections.weight_move is None


def test_a_move_that_the_plan_does_not_have_is_other_time(compare):
    typed = plan({"rollout": "a:1"}, precision="fp32")
    typed["cluster"]["gpu_types"]["round"]["cpu"] = True  # where rollout is in the trainer's own process
    found = compare(typed, times_of(typed, update_weights=3.0))
    assert (found.cluster.corrections.weight_move, other_seconds(found)) == (None, approx(4))


def test_a_reward_function_is_other_time(compare):
    found = compare(plan(), times_of(plan(), reward=3.0))
    assert ("reward" in factors(found), other_seconds(found), found.warnings) == (False, approx(4), [])


def test_gen_of_2024_includes_the_old_log_probabilities(compare):
    times = times_of(plan())
    old = {"gen": times["gen"] + times["old_log_prob"], "update_actor": times["update_actor"]}
    found = compare(plan(), old, None, "timing")
    assert found.phases[0].name == "rollout + actor_logprob"
    assert factors(found) == approx({"rollout": 2, "actor_logprob": 2, "actor_train": 2}, 0.02)
    assert (other_seconds(found), found.step.measured, found.warnings) == (None, None, [])
    assert "old_logprobs" in compare(plan(old_logprobs="rollout"), old, None, "timing").warnings[0]


def test_waiting_in_async_corrects_nothing(compare):
    typed = plan(mode="async")
    found = compare(typed, times_of(typed, gen=500.0, rest=100))
    assert (factors(found).keys(), other_seconds(found)) == ({"actor_logprob", "actor_train"}, None)
    with pytest.raises(InputError, match=r"no usable step.*gen is only waiting"):
        compare(typed, {"gen": 5.0, "step": 9.0})


def test_a_phase_that_the_plan_lacks_is_not_other_time(compare):
    found = compare(plan(), times_of(plan(), values=4.0, update_critic=9.0))
    assert other_seconds(found) == approx(1)
    assert ["has no critic_" in warning for warning in found.warnings] == [True, True]


def test_a_task_that_the_run_lacked_is_added_to_its_step(compare):
    typed = plan(reference=TINY)
    found = compare(typed, times_of(typed, ref=None))
    (reference,) = (row for row in found.phases if row.name == "reference")
    assert (reference.measured, other_seconds(found)) == (None, approx(1))
    assert found.step.corrected == approx(found.step.measured + reference.corrected, CLOSE)
    assert "the log has no ref" in found.warnings[0]


@pytest.mark.parametrize("key", ["gen", "reward", "update_actor"])
def test_a_task_that_ran_untimed_is_not_other_time(compare, key):
    times = times_of(typed := plan(reward=TINY))
    del times[key]
    assert other_seconds(compare(typed, times)) is None


def test_overlap_in_the_plan_is_not_other_time(compare):
    typed = plan({"reference": "a:2"}, reference=TINY)
    found = compare(typed, times := times_of(typed))
    assert other_seconds(found) == approx(1, abs=0.05)
    assert found.step.corrected == approx(times["step"] - min(times["ref"], times["old_log_prob"]), CLOSE)
    assert "in turn" in found.notes[-1]


@pytest.mark.parametrize("seconds", [0.0, 5e-05])
def test_next_to_no_time_gives_no_factor(compare, seconds):
    typed = plan(reward=TINY)
    found = compare(typed, times_of(typed, reward=seconds, update_weights=seconds))
    assert ("reward" in factors(found), found.cluster.corrections.weight_move) == (False, None)
    assert "next to no time" in found.warnings[0]


def test_a_total_alone_scales_every_task(compare):
    found = compare(plan(), {"step": (total := times_of(plan())["step"])})
    assert len(factors(found)) == 3
    assert len(set(factors(found).values())) == 1
    assert found.step.corrected == approx(total, CLOSE)


def test_no_factor_stands_in_for_other_lengths(compare):
    typed = hetrl.evaluate(plan()).to_dict()
    shorter = typed["workload"] | {"prompt_tokens": 100, "response_tokens": {"mean": 60, "max": 200}}
    found = compare(typed, times_of(typed | {"workload": shorter}, 1), lengths(100, 60, 200, sequences=4096))
    assert list(factors(found).values()) == approx([1, 1, 1], CLOSE)
    assert "{mean: 60, max: 200}, not the workload's {mean: 256, max: 256}" in found.notes[1]
    assert not found.warnings


def test_replicas_keep_their_share_of_the_tokens(compare):
    def predicted(*stated):
        typed = plan()
        typed["tasks"]["actor_train"] = task(*(replica(2048, f"a:{i}", **t) for i, t in enumerate(stated)))
        rows = compare(typed, times_of(typed), lengths(64, 64)).phases
        return next(row.predicted for row in rows if row.name == "actor_train")

    assert predicted({"tokens": 2048 * 512}, {"tokens": 2048 * 512}) == approx(predicted({}, {}))


def test_signs_of_another_job_are_warned_of(compare):
    assert "8,192 sequences" in compare(plan(), times_of(plan()), lengths(256, 256, 256, 8192)).warnings[0]
    for factor in (5, 1 / 5):
        assert "not this plan's log" in compare(plan(), times_of(plan(), factor)).warnings[-1]


def test_links_faster_than_the_spec_are_warned_of(compare):
    hardware = cluster(("a", 2, {"region": "x"}), ("b", 1, {"region": "y"}), links=[link("x", "y", 0.1)])
    typed = plan({"rollout": "b:0"}, hardware)
    typed["tasks"]["rollout"]["weight_sync"] = "full"
    found = compare(typed, times_of(typed, update_weights=1.0, rest=5))
    assert found.cluster.corrections.weight_move is None
    assert "faster than the cluster says" in found.warnings[0]
    assert 0 < other_seconds(found) < 5  # the batch's time on the link is predicted already


def test_a_second_calibration_changes_nothing(compare):
    typed = hetrl.evaluate(plan()).to_dict()
    first = cluster_data(compare(typed, times := times_of(typed, 1.7)).cluster)
    assert cluster_data(compare(typed | {"cluster": first}, times).cluster) == first


@pytest.mark.parametrize(("seconds", "length"), [(1e8, 1), (0.02, 1e8), (1e8, 1e8)])
def test_wild_figures_still_give_a_valid_cluster(compare, seconds, length):
    times = dict.fromkeys(["gen", "old_log_prob", "update_actor", "update_weights", "step"], seconds)
    found = compare(plan(), times, lengths(length, length))
    assert found.warnings
    assert hetrl.evaluate(plan(hardware=cluster_data(found.cluster))).estimate.step_seconds > 0


def test_the_tokens_of_tools_in_a_logged_length_are_not_counted_twice():
    agent = load_workload(plan()["workload"] | {"turns": {"mean": 3, "max": 5}, "tool_tokens": 100})
    logged = logged_workload(agent, {"response_length/mean": 700, "response_length/max": 2000})
    assert (logged.response.mean, logged.completion.mean, logged.completion.max) == (500, 700, 2000)
