"""A launch from a file of overrides, or from a script, which is read and never run."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.spec.limits import MIB
from hetrl.spec.wording import show, unreadable, within
from hetrl.verl import keys
from hetrl.verl.launch import Launch
from hetrl.verl.rules import broken_rules
from hetrl.verl.text.arguments import read_arguments
from hetrl.verl.text.caveats import check_keys, surprises, unmodelled
from hetrl.verl.text.context import check_context
from hetrl.verl.text.notes import Notes
from hetrl.verl.text.problem import read_workload
from hetrl.verl.text.roles import read_roles
from hetrl.verl.text.schedule import read_schedule
from hetrl.verl.text.servers import read_reward, read_rollout
from hetrl.verl.text.settings import Settings
from hetrl.verl.text.spellings import mistyped
from hetrl.verl.text.stages import broken_interleaving
from hetrl.verl.text.unknown import readable
from hetrl.verl.text.values import Unknown

_LONGEST = MIB // 4
_WANTED = "a file of verl's overrides, or a script that starts verl"


class Reading(NamedTuple):
    launch: Launch
    broken: list[str]  # all that stops it from starting
    warnings: list[str]
    assumptions: list[str]
    settings: dict[str, object]  # the overrides as 0.9.1 spells them, and the variables as `env.NAME`


def read_launch(path: str, mean_prompt: float | None = None, mean_response: float | None = None) -> Reading:
    """A mean that is not given is its cap. A launch that is broken comes back as near as it can be held."""
    text, notes = _text(path), Notes()
    with within(source=path):
        try:
            arguments = read_arguments(text, notes)
            settings = Settings(arguments, notes)
        except RecursionError:
            raise InputError("is nested too deeply to read; give its overrides as a plain list") from None
        launch = _launch(settings, Path(path).parent, mean_prompt, mean_response)
    check_keys(settings)
    notes.warnings += [*surprises(settings, launch), *unmodelled(settings, launch)]
    values = {key: _plain(settings.peek(key)) for key in settings.given}
    values |= {f"env.{name}": readable(value) for name, value in arguments.env.items()}
    return Reading(launch, _once(notes.broken), _once(notes.warnings), _once(notes.assumptions), values)


def _text(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LONGEST + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error, _WANTED) from None
    text = data.decode(json.detect_encoding(data), errors="replace")
    if len(data) > _LONGEST or "\0" in text:
        problem = "is not text" if "\0" in text else f"is over {_LONGEST // 1024} KiB"
        raise InputError(f"{problem}; give {_WANTED}", source=path)
    return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff")


def _launch(
    settings: Settings, folder: Path, mean_prompt: float | None, mean_response: float | None
) -> Launch:
    _check_model_key(settings)
    schedule = read_schedule(settings)
    workload = read_workload(settings, schedule, folder, mean_prompt, mean_response)
    models = workload.models
    reward = read_reward(settings, schedule, models["reward"]) if "reward" in models else None
    pools = {name: pool for name, pool in schedule.pools.items() if reward or name != "reward"}
    roles = read_roles(settings, schedule, workload)
    launch = Launch(workload, pools, roles, read_rollout(settings, schedule, models["rollout"]), reward)
    check_context(settings, workload)
    settings.notes.broken += broken_interleaving(settings, launch, schedule.mini_batch)
    settings.notes.broken += broken_rules(
        launch, schedule.mini_batch, streams=schedule.trainer != "one_step_off"
    )
    return launch


def _check_model_key(settings: Settings) -> None:
    key = f"{keys.MODEL}.path"
    if key not in settings.given and (typed := mistyped(key, settings.given)):
        raise InputError(f"verl has no key {show(typed)}; did you mean {key}?")


def _once(sentences: list[str]) -> list[str]:
    return list(dict.fromkeys(sentences))


def _plain(value: object) -> object:
    if isinstance(value, Unknown):
        return value.text
    return [_plain(item) for item in value] if isinstance(value, list) else value
