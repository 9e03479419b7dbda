"""A launch from a file of overrides, or from a script, which is read and never run."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.rules import broken_rules
from hetrl.backends.verl.text.arguments import Arguments, read_arguments
from hetrl.backends.verl.text.caveats import caveats, surprises
from hetrl.backends.verl.text.hints import Hints
from hetrl.backends.verl.text.known_keys import check_keys
from hetrl.backends.verl.text.launch_workload import check_context, read_workload
from hetrl.backends.verl.text.notes import Notes
from hetrl.backends.verl.text.pipeline_layout import broken_interleaving
from hetrl.backends.verl.text.role_config import read_roles
from hetrl.backends.verl.text.server_config import read_reward, read_rollout
from hetrl.backends.verl.text.settings import Settings, is_megatron
from hetrl.backends.verl.text.trainer_config import TrainerConfig, read_trainer, read_trainer_config
from hetrl.backends.verl.text.weight_sync import read_weight_sync
from hetrl.errors import InputError
from hetrl.spec.limits import MIB
from hetrl.spec.plan import SavedLaunch
from hetrl.spec.text_files import decode_text
from hetrl.spec.wording import unreadable, within
from hetrl.spec.workload import Workload
from hetrl.verl.hook import VARIABLES_KEY
from hetrl.verl.placement import VARIABLE, Placement, decode

PASTED = "verl"  # in place of a path: the key of a request that holds the text

_LONGEST = MIB // 4
_WANTED = "a file of verl's overrides, or a script that starts verl"
_NEWLINE = re.compile(r"\r\n?")

_WorkloadOf = Callable[[Settings, TrainerConfig, str], Workload]


@dataclass(frozen=True)
class ParsedLaunch:
    """A launch that is broken is here as near as it can be held."""

    path: str
    text: str
    arguments: Arguments
    settings: Settings
    schedule: TrainerConfig
    launch: Launch
    placement: Placement | None  # where it is pinned

    @property
    def notes(self) -> Notes:
        return self.settings.notes

    def with_words(self, words: list[str]) -> Self:
        """The same job with other arguments for its layout."""
        arguments = self.arguments._replace(words=words)
        settings = Settings(arguments, Notes(unmodelled=list(self.notes.unmodelled)))
        return type(self)(
            self.path,
            self.text,
            arguments,
            settings,
            *_interpret(settings, _given(self.launch.workload)),
            None,
        )


def read_launch(path: str, hints: Hints = Hints()) -> ParsedLaunch:  # noqa: B008 - it is a tuple
    return _read(path, _text(path), _hinted(Path(path).parent, hints.checked()))


def read_pasted(text: str, hints: Hints) -> ParsedLaunch:
    """As for a request to the service: it touches no file and no network."""
    if len(text) > _LONGEST:
        raise InputError(f"is over {_LONGEST // 1024} KiB; give {_WANTED}", source=PASTED)
    return _read(PASTED, _NEWLINE.sub("\n", text.lstrip("\ufeff")), _hinted(None, hints.checked()))


def read_saved(saved: SavedLaunch, workload: Workload) -> ParsedLaunch:
    """As it was before a plan's changes, with that plan's workload. It touches no file either."""
    return _read(saved.path, saved.text, _given(workload))


def _hinted(folder: Path | None, hints: Hints) -> _WorkloadOf:
    return lambda settings, schedule, engine: read_workload(settings, schedule, engine, folder, hints)


def _given(own: Workload) -> _WorkloadOf:
    return lambda _, __, engine: own if own.engine == engine else own.model_copy(update={"engine": engine})


def _read(path: str, text: str, workload: _WorkloadOf) -> ParsedLaunch:
    notes = Notes()
    with within(source=path):
        try:
            arguments = read_arguments(text, notes)
            settings = Settings(arguments, notes)
        except RecursionError:
            raise InputError("is nested too deeply to read; give its overrides as a plain list") from None
        try:
            schedule, launch = _interpret(settings, workload)
        except InputError as error:
            raise InputError(f"{arguments.cut}\n  {error}") if arguments.cut else error from None
        pinned = settings.peek(f"{VARIABLES_KEY}.{VARIABLE}") or arguments.env.get(VARIABLE)
        placement = decode(str(pinned)) if pinned else None
    return ParsedLaunch(path, text, arguments, settings, schedule, launch, placement)


def _text(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LONGEST + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error, _WANTED) from None
    if len(data) > _LONGEST:
        raise InputError(f"is over {_LONGEST // 1024} KiB; give {_WANTED}", source=path)
    if (text := decode_text(data)) is None:
        raise InputError(f"is not text; give {_WANTED}, in UTF-8", source=path)
    return _NEWLINE.sub("\n", text)


def _interpret(settings: Settings, workload_of: _WorkloadOf) -> tuple[TrainerConfig, Launch]:
    notes, trainer, megatron = settings.notes, read_trainer(settings), is_megatron(settings)
    check_keys(settings, megatron, trainer)
    schedule = read_trainer_config(settings, trainer)
    workload = workload_of(settings, schedule, "verl-megatron" if megatron else "verl-fsdp")
    rollout = read_rollout(settings, schedule, workload)
    reward = read_reward(settings, schedule, workload) if "reward" in workload.models else None
    pools = {name: pool for name, pool in schedule.pools.items() if reward or name != "reward"}
    launch = Launch(workload, pools, read_roles(settings, schedule, workload), rollout, reward)
    launch = launch._replace(weight_sync=read_weight_sync(settings, launch))
    check_context(settings, workload)
    notes.broken += broken_interleaving(settings, launch, schedule.mini_batch)
    notes.broken += broken_rules(launch, schedule.mini_batch, streams=trainer != "one_step_off")
    found = caveats(settings, schedule, launch)
    notes.warnings += [*surprises(settings, launch), *map(str, found)]
    for sentences in vars(notes).values():
        sentences[:] = dict.fromkeys(sentences)
    names = tuple(dict.fromkeys([*notes.unmodelled, *(each.feature for each in found)])) or None
    if names != workload.unmodelled:
        launch = launch._replace(workload=workload.model_copy(update={"unmodelled": names}))
    return schedule, launch
