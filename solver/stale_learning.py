"""Whether stale samples, an agent's turns and LoRA still learn. It runs the tiny example on CPUs."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from hetrl.catalog.example import EXAMPLES
from hetrl.launcher.local import local_ray
from hetrl.nodes.matching import LABEL, LiveNode
from hetrl.spec.metrics import read_metrics

_STEPS, _WINDOW, _SLOWDOWN = 60, 5, 1.5
_CLUSTER, _WORKLOAD = (
    yaml.safe_load(path.read_text()) for path in (EXAMPLES[-1].cluster, EXAMPLES[-1].workload)
)
_STALE = {"mode": "async", "max_staleness": 4}
# The tool tells a digit that the prompt does not, and only the second turn is rewarded, for repeating it.
_TOOLS = """
def step(secret, turn):
    return secret if turn == 1 else None

def reward(history, secret):
    said = history[2] if len(history) > 2 else ""
    return sum(1.0 if own == secret else 0.2 * own.isdigit() for own in said) / max(len(said), 4)
"""


def rewards(
    address: str, folder: Path, name: str, steps: int, job: dict[str, Any], **training: object
) -> list[float]:
    """The mean over a few steps up to each, with rollout on one node and the rest on the other."""
    places = {"rollout": "slow:0"} | dict.fromkeys(("reference", "actor_logprob", "actor_train"), "fast:0")
    tasks = {
        task: {"replicas": [{"sequences": 128, "stages": [{"gpus": [gpu], "layers": 2}]}]}
        for task, gpu in places.items()
    }
    workload = (
        _WORKLOAD | job | {"training": _WORKLOAD["training"] | {"steps": steps, "replan": False} | training}
    )
    (plan := folder / f"{name}.json").write_text(
        json.dumps({"cluster": _CLUSTER, "workload": workload, "tasks": tasks})
    )
    options = "--ray", address, "--wait", "60", "-o", str(folder / name)
    command = [sys.executable, "-m", "hetrl", "apply", str(plan), *options]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise RuntimeError(done.stderr)
    each = [record.reward for record in read_metrics(folder / name)]
    return [fmean(each[max(0, end - _WINDOW) : end]) for end in range(1, len(each) + 1)]


def main() -> int:
    nodes, met = [LiveNode(name, "", "", {LABEL: name}, 1, 1, 1) for name in ("fast", "slow")], True
    with tempfile.TemporaryDirectory() as path, local_ray(nodes) as (address, _):
        folder = Path(path)
        for seed in range(3):
            sync = rewards(address, folder, f"sync{seed}", _STEPS, {}, seed=seed)
            stale = rewards(address, folder, f"stale{seed}", int(_SLOWDOWN * _STEPS), _STALE, seed=seed)
            for goal in (0.5, 0.9, sync[-1]):
                first, later = (
                    next((n for n, own in enumerate(run, 1) if own >= goal), None) for run in (sync, stale)
                )
                print(
                    f"seed {seed}: a reward of {goal:.3f} at step {first} in sync mode, and {later} stale",
                    flush=True,
                )
            met &= max(stale) >= sync[-1]

        (folder / "tools.py").write_text(_TOOLS)
        (folder / "secrets.jsonl").write_text(
            "".join(json.dumps({"prompt": "a", "secret": own}) + "\n" for own in "1234")
        )
        tools = {"data": "secrets.jsonl", "environment": "tools.py", "reward_function": "tools.py"}
        agent = {"turns": 2, "tool_tokens": 1, "response_tokens": {"mean": 8, "max": 16}}
        others = {
            "two turns with a tool": rewards(address, folder, "agent", 2 * _STEPS, agent, **tools),
            "LoRA of rank 8": rewards(address, folder, "lora", _STEPS, {"lora": {"rank": 8}}),
        }
    for name, own in others.items():
        print(f"{name}: the reward goes from {own[0]:.2f} to {own[-1]:.2f} in {len(own)} steps")
    return int(not met or any(own[-1] < 0.7 for own in others.values()))


if __name__ == "__main__":
    sys.exit(main())
