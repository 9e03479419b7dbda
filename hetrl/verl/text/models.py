"""The models behind the paths of a launch, which are often folders on another machine."""

from pathlib import Path

from hetrl.catalog.models import find_model
from hetrl.errors import InputError
from hetrl.spec.model_files import find_config
from hetrl.spec.model_source import resolve_model
from hetrl.spec.wording import show, within
from hetrl.spec.workload import ModelSource
from hetrl.verl.text.settings import Settings, unknowable
from hetrl.verl.text.values import Unknown


def read_model(settings: Settings, key: str, folder: Path) -> ModelSource | None:
    """None if the launch names none."""
    settings.asked.add(key)
    value = settings.peek(key)
    if value is None:
        return None
    path = value.text if isinstance(value, Unknown) else str(value)
    if not path.strip():
        raise InputError("is empty; give a model's hub id or folder", key)
    exact = not isinstance(value, Unknown) and (find_config(path, folder) or find_model(path))
    if not exact and (name := _namesake(path)):
        settings.notes.assumptions.append(
            f"The model {show(path)} is not here, and is taken to have the shape of {name}."
        )
        return name
    if isinstance(value, Unknown):
        raise unknowable(key, value)
    with within(key):
        return resolve_model(path, folder=folder)


def _namesake(path: str) -> str | None:
    """The last folder that is named after a catalog model, as it is or as a hub's cache spells it."""
    for part in reversed(path.split("/")):
        if model := find_model(part.rpartition("--")[2].replace("___", ".")):
            return model.name
    return None
