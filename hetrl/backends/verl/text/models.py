"""The models behind the paths of a launch, which are often folders on another machine."""

import os
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.values import Unknown
from hetrl.catalog.models import CatalogModel, find_model
from hetrl.errors import InputError
from hetrl.spec.model_files import find_config
from hetrl.spec.model_source import load_model, resolve_model
from hetrl.spec.wording import show, within
from hetrl.spec.workload import ModelSource

ACTOR_PATH = f"{keys.MODEL}.path"
REWARD_PATH = f"{keys.REWARD}.model_path"
_OPTIONS = {ACTOR_PATH: "--model", REWARD_PATH: "--reward-model"}


def read_model(settings: Settings, key: str, folder: Path, shape: str | None = None) -> ModelSource | None:
    """None if the launch names none. `shape` is a model that the user says it is like."""
    option = _OPTIONS.get(key, "--model")  # a critic is then taken to be like the actor
    if shape is not None:
        with within(option):
            return resolve_model(shape, folder=Path())
    remedy = f"give {option}, with a catalog name or the config.json of a model of that shape"
    if (path := _path(settings, key)) is None:
        return None
    if not path.strip():
        raise InputError(f"is empty; write the model's hub id or folder, or {remedy}", key)
    value = settings.peek(key)
    here = os.path.expandvars(path) if isinstance(value, Unknown) else path
    if not (find_config(here, folder) or find_model(here)) and (namesake := _namesake(path)):
        settings.notes.assumptions.append(
            f"The model {show(path)} is not here, and is taken to have the shape of {namesake[0].name}."
        )
        return namesake[0].name
    if isinstance(value, Unknown) and "$" in here.rstrip("/").rpartition("/")[2]:
        raise InputError(f"depends on {value.reason}; write the value, or {remedy}", key)
    try:
        return resolve_model(here, folder=folder)
    except InputError as error:
        raise InputError(f"{str(error).partition('; use ')[0]}; {remedy}", key) from None


def read_context(settings: Settings, key: str, source: ModelSource) -> int | None:
    """The `max_position_embeddings` that verl will find, where that is known."""
    extended = settings.peek(f"{key.rpartition('.')[0]}.override_config.max_position_embeddings")
    if isinstance(extended, int):
        return extended
    namesake = _namesake(_path(settings, key) or "")
    if namesake and namesake[0].name == source:
        return namesake[0].context_of(namesake[1])
    return load_model(source).context


def _path(settings: Settings, key: str) -> str | None:
    value = settings.peek(key)
    return value.text if isinstance(value, Unknown) else None if value is None else str(value)


def _namesake(path: str) -> tuple[CatalogModel, str] | None:
    """The last folder that is named after a catalog model, as it is or as a hub's cache spells it."""
    names = (part.rpartition("--")[2].replace("___", ".") for part in reversed(path.split("/")))
    return next(((model, name) for name in names if (model := find_model(name))), None)
