"""A script and its export, run by bash and composed by verl's Hydra config, differ only in listed keys."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import hetrl
from hetrl.backends.verl.changes import LISTED
from hetrl.backends.verl.export import export
from tests.verl.real import answer, needs_verl
from tests.verl.scripts import SCRIPTS, arguments_from_bash

pytestmark = needs_verl

ROOT = Path(__file__).parents[2]
NODES = [("H100-SXM", 8), ("H100-SXM", 4), ("A100-SXM-80GB", 4)]
CLUSTER = {
    "nodes": [
        {"name": f"n{at}", "gpu": gpu, "gpus": gpus, "nic_gbps": 800, "host_memory_gib": 2048}
        for at, (gpu, gpus) in enumerate(NODES)
    ]
}
OWN_ARGUMENT = "trainer.experiment_name=from_the_command_line"


def documented():
    """The table of keys in docs/verl.md, by kind."""
    rows = re.findall(r"(?m)^\| ([\w -]+) \| (`.*`) \|$", (ROOT / "docs/verl.md").read_text())
    return {kind: re.findall(r"`(\S+)`", names) for kind, names in rows if kind in LISTED}


def leaves(section, prefix=""):
    for name, value in section.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    path, found = tmp_path_factory.mktemp("scripts") / "launch.sh", {}
    for name, text in SCRIPTS.items():
        path.write_text(text)
        plan = hetrl.plan(CLUSTER, verl=path, mean_prompt=200, mean_response=800, evaluations=8)
        found[name] = hetrl.evaluate(json.loads(json.dumps(plan.to_dict())))
    return found


@pytest.fixture(scope="module")
def configs(plans, tmp_path_factory):
    lists = {}
    for name, plan in plans.items():
        lists[f"{name}/before"] = arguments_from_bash(SCRIPTS[name], OWN_ARGUMENT)
        lists[f"{name}/script"] = arguments_from_bash(export(plan).script, OWN_ARGUMENT)
        assert sorted(lists[f"{name}/script"]) == sorted([*export(plan).overrides, OWN_ARGUMENT])
    folder = tmp_path_factory.mktemp("configs")
    (folder / "lists.json").write_text(json.dumps(lists))
    return answer("configs.py", folder, folder / "lists.json")


@pytest.mark.parametrize("name", SCRIPTS)
def test_only_listed_keys_differ(name, plans, configs):
    outcomes = [configs[f"{name}/{form}"] for form in ("before", "script")]
    assert [outcome.get("error") for outcome in outcomes] == [None, None]
    before, script = (dict(leaves(outcome["config"])) for outcome in outcomes)
    assert script["trainer.experiment_name"] == "from_the_command_line"

    changed = {key for key in before | script if before.get(key) != script.get(key)}
    patterns = [pattern for names in documented().values() for pattern in names]
    assert changed
    ends = {key: (key.split(".")[-1], ".".join(key.split(".")[-2:])) for key in changed}
    assert {
        key for key in changed if not any(fnmatchcase(e, p) for e in ends[key] for p in patterns)
    } == set()
    for change in plans[name].launch.changes:
        assert change.after is None or script[change.key] == change.after
    strategies = [config["actor_rollout_ref.actor.strategy"] for config in (before, script)]
    assert strategies.count("megatron") in (0, 2)


def test_the_docs_list_every_key_that_may_change():
    assert documented() == {kind: names.split() for kind, names in LISTED.items()}


def test_the_keys_that_check_knows_are_those_of_verls_configs(tmp_path):
    assert answer("config_keys.py", tmp_path) == json.loads(
        (ROOT / "hetrl/backends/verl/text/config_keys.json").read_text()
    )
