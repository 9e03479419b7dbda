"""Responses lengthen during RL. A plan's memory does not."""

from pathlib import Path

import pytest

import hetrl
from hetrl.spec.load import load_workload

PROFILES = Path(__file__).parents[2] / "profiles"


@pytest.mark.parametrize(
    ("cluster", "workload"), [("mixed-8", "qwen3-4b-ppo-async"), ("mixed-24", "qwen3-8b-reasoning")]
)
def test_a_plan_that_fits_still_fits_when_every_response_reaches_its_cap(cluster, workload):
    job = load_workload(PROFILES / f"workloads/{workload}.yaml")
    job = job.model_dump(mode="json") | {
        "response_tokens": {"mean": job.response.max // 4, "max": job.response.max}
    }
    plan = hetrl.plan(PROFILES / f"clusters/{cluster}.yaml", job, evaluations=30)
    data, cap = plan.model_dump(mode="json"), plan.workload.response.max
    data["workload"]["response_tokens"] = {"mean": cap, "max": cap}
    before, after = plan.estimate, hetrl.evaluate(data).estimate
    assert (before.fits, after.fits) == ("yes", "yes")
    assert all(after.peak_memory_gib[gpu] <= peak + 1e-3 for gpu, peak in before.peak_memory_gib.items())
    assert after.step_seconds > 1.2 * before.step_seconds
