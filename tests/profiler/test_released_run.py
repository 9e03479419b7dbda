from pathlib import Path

import hetrl
from hetrl.spec.metrics import placement_digest, read_metrics

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


def test_the_steps_of_a_run_of_version_1_are_still_those_of_its_plan():
    plan = hetrl.evaluate(RUN / "applied-plan.json")
    assert {record.placement for record in read_metrics(RUN)} == {placement_digest(plan.tasks)}
