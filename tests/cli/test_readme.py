"""The README's figures are those that its commands give."""

import re
from pathlib import Path

import pytest
import yaml

from hetrl import evaluate, plan

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def test_its_first_screen_shows_what_the_example_prints(hetrl):
    shown = set(README.partition("```text\n")[2].partition("```")[0].splitlines()) - {"..."}
    assert len(shown) > 5
    assert shown <= set(hetrl("plan --example").out.splitlines())


@pytest.mark.parametrize("staleness", [1, 4])
def test_the_agents_steps(staleness):
    job = yaml.safe_load((ROOT / "profiles/workloads/qwen3-8b-agent.yaml").read_text())
    found = plan(ROOT / "profiles/clusters/two-regions.yaml", job | {"max_staleness": staleness})
    full = found.to_dict()
    assert full["tasks"]["rollout"]["weight_sync"] == "delta"
    full["tasks"]["rollout"]["weight_sync"] = "full"
    steps = (
        evaluate(full).estimate.step_seconds,
        found.estimate.step_seconds,
        found.search.baselines["one-type"],
    )
    row = README.partition(f"| `max_staleness: {staleness}` |")[2].partition("\n")[0]
    assert re.findall(r"\d+", row) == [f"{own:.0f}" for own in steps]
