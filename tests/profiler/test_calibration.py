from pytest import approx

import hetrl
from hetrl.backends.registry import evaluator_for
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.profiler.calibration import STEP, calibrate, predicted_seconds
from tests.cases import cluster, link, replica, task
from tests.profiler.logs import plan

ROLLOUT, TRAIN, MOVE = ("rollout",), ("actor_train",), ("weight_move",)
CLOSE = 0.005


def predictor(typed):
    full = hetrl.evaluate(typed)
    return full.cluster, lambda hardware: evaluate_tasks(evaluator_for(hardware, full.workload), full.tasks)


def across_a_link():
    typed = plan(
        None, cluster(("a", 2, {"region": "x"}), ("b", 1, {"region": "y"}), links=[link("x", "y", 0.1)])
    )
    typed["tasks"]["actor_train"] = task(replica(2048, "a:1"), replica(2048, "b:0"))
    return predictor(typed)


def test_each_timer_is_met_and_the_rest_of_the_step_is_other_time():
    hardware, predict = predictor(plan())
    before = predict(hardware)
    scales = {("rollout", "actor_logprob"): 2.5, TRAIN: 0.6, MOVE: 4}
    measured = {timer: scale * predicted_seconds(before, timer) for timer, scale in scales.items()}
    measured[STEP] = sum(measured.values()) + 7
    result = calibrate(hardware, predict, measured)
    assert {timer: predicted_seconds(result.after, timer) for timer in measured} == approx(measured, CLOSE)
    assert result.cluster.corrections.other_seconds == approx(7, abs=CLOSE * measured[STEP])
    assert (result.before.seconds, result.unmet, hardware.corrections) == (before.seconds, [], None)
    assert calibrate(result.cluster, predict, measured).cluster.corrections == result.cluster.corrections


def test_time_on_a_link_is_not_scaled():
    hardware, predict = across_a_link()
    seconds = 1.5 * predicted_seconds(predict(hardware), TRAIN)
    result = calibrate(hardware, predict, {TRAIN: seconds})
    assert predicted_seconds(result.after, TRAIN) == approx(seconds, CLOSE)
    assert result.cluster.corrections.tasks["actor_train"]["round"] > 2
    assert result.cluster.links == hardware.links


def test_a_time_that_the_link_alone_exceeds_is_unmet_and_spoils_no_other():
    hardware, predict = across_a_link()
    seconds = 2 * predicted_seconds(predict(hardware), ROLLOUT)
    result = calibrate(hardware, predict, {TRAIN: 1.0, ROLLOUT: seconds})
    assert (result.unmet, list(result.cluster.corrections.tasks)) == ([TRAIN], ["rollout"])
    assert predicted_seconds(result.after, ROLLOUT) == approx(seconds, CLOSE)
