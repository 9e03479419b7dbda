"""What is submitted to Ray for a run: its command, and its plan with each name resolved by the configuration.

Planning carries `training` along unread, so a plan may hold paths for its owner's own `hetrl apply`. Here is
the one place where a plan's text could come to be a file, a download or code.
"""

import io
import re
import shlex
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from hetrl import planner
from hetrl.api.config import Config, RayCluster
from hetrl.api.worker_calls import StoredPlan, parse_plan, title, to_store
from hetrl.backends.registry import backend_of
from hetrl.catalog.models import find_model
from hetrl.errors import InputError
from hetrl.spec.load import load_training
from hetrl.spec.model_source import load_model
from hetrl.spec.wording import either, field_path, show, within
from hetrl.spec.workload import ModelSource, Workload

PLAN_NAME = "plan.json"

_Entry = TypeVar("_Entry")
_SECTIONS = {"data": "datasets", "reward_function": "reward_functions", "environment": "environments"}
_NO_MODEL = (None, "none", "function")
# transformers builds a model of random weights from its keys, and some of them load code: `auto_map`,
# `attn_implementation`. So text stands only under these, and is one plain word.
_WORD_KEYS = re.compile(
    r"model_type|architectures|hidden_act|(torch_)?dtype|transformers_version|(mlp_)?layer_types|(rope_)?type"
)
_WORD = re.compile(r"\w[\w.+-]*", re.ASCII)


class PackagedPlan(NamedTuple):
    package: bytes  # a zip that holds the plan
    steps: int | None
    on_verl: bool
    gpus: list[str]
    step_seconds: float  # predicted


def package_plan(stored: bytes, config: Config) -> PackagedPlan:
    plan = planner.evaluate(given := parse_plan(stored))
    assert plan.estimate
    if plan.launch:
        problem = "could name any file or code, so the service does not run it; use `hetrl apply`"
        raise InputError(problem, "launch", "plan")
    workload, on_verl = plan.workload, backend_of(plan.workload).runs_on_verl
    with within(source="plan"):
        backend_of(workload).check_runnable(plan)
    with within("workload", source="plan"):
        steps, update = (
            load_training(workload).steps,
            dict[str, Any](training=_resolve_training(workload, config)),
        )
        for role in ("actor", "reference", "critic", "reward"):
            if (source := getattr(workload, role)) not in _NO_MODEL:
                with within(role):
                    update[role] = _resolve_model(source, config, needs_weights=on_verl)
    package = io.BytesIO()
    with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            PLAN_NAME, given.model_copy(update={"workload": workload.model_copy(update=update)}).to_json()
        )
    return PackagedPlan(
        package.getvalue(), steps, on_verl, list(plan.estimate.peak_memory_gib), plan.estimate.step_seconds
    )


def apply_command(cluster: RayCluster, folder: str, steps: int | None, on_verl: bool) -> str:
    """Ray gives it to a shell. Of a request it holds only `steps`, which is a number."""
    command = [
        cluster.python,
        "-m",
        "hetrl",
        "apply",
        PLAN_NAME,
        "--ray",
        "auto",
        "--queue",
        "--tell-records",
    ]
    command += ["-o", folder, "--wait", str(cluster.wait_seconds)]
    command += ["--steps", str(steps)] if steps else []
    command += ["--python", cluster.verl_python] if on_verl and cluster.verl_python else []
    return shlex.join(command)


def recount_command(cluster: RayCluster, folder: str, steps: int | None) -> str:
    return shlex.join([cluster.python, "-m", "hetrl", "recount", folder, "--steps", str(steps or 0)])


def replacing_plan(own: bytes, printed: str, name: str) -> StoredPlan:
    """The plan that a run went on with. It keeps its `own` workload, which has names in place of paths."""
    plan = parse_plan(printed.encode()).model_copy(update={"workload": parse_plan(own).workload})
    return to_store(planner.evaluate(plan), f"{title(plan.workload)}, {name}")


def look_up(name: str, section: str, entries: Mapping[str, _Entry]) -> _Entry:
    if name not in entries:
        remedy = (
            f"use {either(map(show, entries))}" if entries else "it has none until its --config gives some"
        )
        raise InputError(f"{show(name)} is not among the service's {section}; {remedy}")
    return entries[name]


def _resolve_training(workload: Workload, config: Config) -> dict[str, Any]:
    given = load_training(workload).model_dump(exclude_unset=True, exclude_none=True)
    for key, section in _SECTIONS.items():
        if key in given:
            with within(f"training.{key}"):
                given[key] = look_up(given[key], section, getattr(config, section))
    if backend_of(workload).runs_on_verl:
        if "data" not in given:
            raise InputError(
                "missing, and verl has no built-in task; name one of the datasets", "training.data"
            )
    elif "data" in given and workload.reward == "function" and "reward_function" not in given:
        raise InputError("missing; name one of the reward_functions", "training.reward_function")
    return given


def _resolve_model(source: ModelSource, config: Config, needs_weights: bool) -> ModelSource:
    """A run reads a model that has weights from where they are, and its keys serve only the estimate."""
    if isinstance(source, str):
        entry, location = find_model(source), look_up(source, "models", config.models)
        assert entry
        return source if location == source else {**entry.config, "name": source, "_name_or_path": location}
    name = load_model(source).name
    if "_name_or_path" in source or name in config.models or needs_weights:
        return source | {"name": name, "_name_or_path": look_up(name, "models", config.models)}
    for key, value in source.items():
        if key != "name":
            _check_safe(value, key)
    return source


def _check_safe(value: object, *path: str) -> None:
    key = path[-1]
    if key.startswith("_") or (isinstance(value, str) and not _is_safe(key, value)):
        raise InputError("could name a file or code, so a run may not have it; remove it", field_path(*path))
    for name, entry in value.items() if isinstance(value, dict) else ():
        _check_safe(entry, *path, name)
    for entry in value if isinstance(value, list) else ():
        _check_safe(entry, *path)


def _is_safe(key: str, text: str) -> bool:
    is_literal = re.fullmatch(r"[\d.e+-]*\d|true|false", text, re.IGNORECASE)  # typed in quotes
    return bool(is_literal or (_WORD_KEYS.fullmatch(key) and _WORD.fullmatch(text)))
