"""A user's launch as a plan carries it, and as it comes out again."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetrl.backends.verl.changes import Changes, edited_words, override
from hetrl.backends.verl.reading import PASTED, ParsedLaunch
from hetrl.backends.verl.text.arguments import Arguments, read_arguments
from hetrl.backends.verl.text.notes import Notes
from hetrl.backends.verl.text.script_editor import rewrite
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import read_trainer
from hetrl.backends.verl.text.values import plain
from hetrl.errors import InputError
from hetrl.spec.metrics import placement_digest
from hetrl.spec.plan import Change, Plan, SavedLaunch, TaskPlan
from hetrl.spec.workload import Task, Workload
from hetrl.verl.placement import Placement, encode, gpus_by_node

_ENTRIES = {
    "one_step_off": "verl.experimental.one_step_off_policy.main_ppo",
    "fully_async": "verl.experimental.fully_async_policy.fully_async_main",
}
_ESTIMATED: dict[str, Any] = {
    **{name: {"mean"} for name in ("prompt_tokens", "response_tokens", "turns")},
    **dict.fromkeys(("oversampling", "tool_seconds", "tool_tokens", "image_tokens"), True),
    **dict.fromkeys(("reward_seconds", "reward_tokens", "unmodelled"), True),
}


def saved_launch(
    reading: ParsedLaunch,
    changes: Changes,
    placement: Placement,
    workload: Workload,
    tasks: Mapping[Task, TaskPlan],
    step_seconds: float | None,
) -> SavedLaunch:
    typed = reading.settings.as_spelt
    return SavedLaunch(
        path=PASTED if reading.path == PASTED else str(Path(reading.path).absolute()),
        text=reading.text,
        changes=tuple(
            Change(key=key, before=plain(typed.get(key)), after=new) for key, new in changes.items()
        ),
        placement=encode(placement),
        step_seconds=step_seconds,
        digest=_digest(workload, tasks),
    )


def edited_arguments(plan: Plan, environment: Mapping[str, str] | None = None) -> Arguments:
    """With an `environment`, as the script would give them here. Raises `InputError` for an edited plan."""
    saved = plan.launch
    assert saved
    if saved.digest != _digest(plan.workload, plan.tasks):
        remedy = "make the change in the launch, and check or plan that"
        raise InputError(f"its workload or tasks were edited, and its launch would not follow; {remedy}")
    arguments, changes = read_arguments(saved.text, Notes(), environment, path=saved.path), _changes(saved)
    if not arguments.entry:  # a list's trainer and engine were told by its keys
        settings = Settings(arguments, Notes())
        arguments = arguments._replace(entry=_ENTRIES.get(read_trainer(settings), ""))
        if plan.workload.engine == "verl-megatron" and "name" not in settings.options:
            changes["model_engine"] = "megatron"
    return arguments._replace(words=edited_words(arguments.words, changes))


def edited_script(saved: SavedLaunch) -> str | None:
    """None if the launch is a list."""
    if not read_arguments(saved.text, Notes()).script:
        return None
    if not (changes := _changes(saved)):
        return saved.text
    gpus = gpus_by_node(saved.placement)
    overrides = [override(key, value) for key, value in changes.items() if value is not None]
    removed = [key for key, value in changes.items() if value is None]
    return rewrite(saved.text, overrides, removed, len(gpus), max(gpus.values()))


def _changes(saved: SavedLaunch) -> Changes:
    return {change.key: change.after for change in saved.changes}


def _digest(workload: Workload, tasks: Mapping[Task, TaskPlan]) -> str:
    """Of all but the figures that are no part of a launch. Later versions must give the same."""
    job = workload.model_dump_json(exclude=_ESTIMATED, exclude_defaults=True)
    return hashlib.sha256(f"{job}{placement_digest(tasks)}".encode()).hexdigest()[:12]
