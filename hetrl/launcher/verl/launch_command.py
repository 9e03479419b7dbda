"""The verl command that `apply` starts: a plan's export, or the user's own launch with the plan's changes."""

import os
import shlex
from collections.abc import Iterator, Sequence

from hetrl.backends.verl import keys
from hetrl.backends.verl.export import Export, export, launch_export
from hetrl.backends.verl.saving import edited_arguments
from hetrl.backends.verl.text.arguments import Arguments
from hetrl.backends.verl.text.placeholders import as_typed, is_known, reason_of
from hetrl.backends.verl.text.renamed_keys import current_key
from hetrl.backends.verl.text.settings import Settings, key_of
from hetrl.errors import InputError
from hetrl.inputs.paths import search_folders
from hetrl.launcher.verl.extra_overrides import change_warnings
from hetrl.spec.plan import Plan
from hetrl.spec.wording import line_numbers
from hetrl.verl import VERSION
from hetrl.verl.hook import merged, pinning_variables

# `apply` joins the Ray that it has checked, and Ray refuses these from a driver that joins one.
_OWN_RAY = tuple(f"ray_kwargs.ray_init.{name}" for name in ("address", "num_cpus", "num_gpus"))
_REWARDS = (f"{keys.REWARD_FUNCTION}.path", f"{keys.REWARD}.enable", "reward.reward_manager.name")


def launch_command(plan: Plan, plan_path: str, extra: Sequence[str]) -> Export:
    """Build the command. `extra` are the user's overrides.

    Raises `InputError` for a value that only running the script would give.
    """
    if not plan.launch:
        exported = export(plan, search_folders(plan_path))
        for word in filter(lambda word: "\\${" in word, exported.overrides):
            raise InputError(
                "has ${ in it, which verl fills in even where it is escaped; rename it", key_of(word)
            )
        return exported
    arguments, given = edited_arguments(plan, os.environ), Settings.of(extra).final_values
    if not is_known(arguments.folder):
        remedy = "start from the folder that the script needs, or run the one that `hetrl export` prints"
        raise InputError(f"verl would start in {reason_of(arguments.folder)}, which is not here; {remedy}")
    words = [word for word in arguments.words if key_of(word) not in _OWN_RAY]
    for word in words:
        if not is_known(word) and key_of(word) not in given:
            remedy = "give its value after --, or run the script that `hetrl export` prints"
            problem = f"depends on {reason_of(word)}, and apply runs no script; {remedy}"
            raise InputError(problem, key_of(word) or as_typed(word))
    words = list(filter(is_known, words))
    if "fully_async" not in arguments.entry:  # the one trainer that still reads the old spellings
        _check_rewards([*words, *extra])

    env = {name: value for name, value in arguments.env.items() if is_known(value)}
    env.pop("CUDA_VISIBLE_DEVICES", None)  # the plan chooses them
    started = launch_export(plan, arguments._replace(words=words, env=env))
    planned = [word for word in edited_arguments(plan).words if is_known(word) and key_of(word)]
    moved = [word for word in words if key_of(word) and word not in planned]
    return started._replace(
        env=merged(env, pinning_variables(started.placement)),
        warnings=[*started.warnings, *change_warnings(planned, moved), *_left_out(arguments)],
    )


def _check_rewards(words: Sequence[str]) -> None:
    typed, settings = set(map(key_of, words)), Settings.of(words).final_values
    for key in sorted(typed):
        if (
            (new := current_key(key)) in _REWARDS
            and new not in typed
            and settings[new] not in (None, False, "naive")
        ):
            problem = f"verl {VERSION} ignores it, and would learn from another reward"
            raise InputError(f"{problem}; write it as {new}, and the keys beside it likewise", key)


def _left_out(arguments: Arguments) -> Iterator[str]:
    if arguments.wrapper:
        yield f"apply starts verl itself, without `{shlex.join(map(as_typed, arguments.wrapper))}`."
    if arguments.skipped:
        yield f"apply starts only verl, and not the script's commands at {line_numbers(arguments.skipped)}."
    for name, value in arguments.env.items():
        if not is_known(value):
            yield f"verl does not get the script's {name}, which depends on {reason_of(value)}."
