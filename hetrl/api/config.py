"""The service's configuration: all that a run may touch. A request picks from it by name."""

import os
from pathlib import Path, PurePosixPath
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.fields import FORMAT_VERSION, Name, Table, Text, Version, number
from hetrl.spec.load import load_spec
from hetrl.spec.wording import field_path, show, within


def _check_address(address: str) -> str:
    try:
        parts = urlsplit(address)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if "@" in address:  # not shown, since it holds a password
        raise InputError("has a user's name or password; remove it, and give token_variable")
    if not valid or not address.isprintable() or any(mark in address for mark in " ?#"):
        raise InputError(f"expected the URL of Ray's dashboard, as in http://head:8265, not {show(address)}")
    return address.rstrip("/")


def _check_given(text: str) -> str:
    if not text or not text.isprintable():
        raise InputError(f"{show(text)} is empty or has a control character; correct or remove it")
    return text


def _check_absolute(path: str) -> str:
    """A job starts in a folder that Ray makes for it, and later removes."""
    if not PurePosixPath(_check_given(path)).is_absolute():
        raise InputError(f"{show(path)} is not an absolute path; give it in full, as Ray's nodes see it")
    return path


def _check_function(function: str) -> str:
    file = function.rpartition(":")[0] or function
    if file.endswith(".py"):
        _check_absolute(file)
    return _check_given(function)


_Given = Annotated[Text, AfterValidator(_check_given)]
_Path = Annotated[Text, AfterValidator(_check_absolute)]


class RayCluster(Spec):
    address: Annotated[Text, AfterValidator(_check_address)] = Field(examples=["http://127.0.0.1:8265"])
    runs_folder: _Path = Field(examples=["/shared/runs"])
    token_variable: _Given | None = None
    python: _Given = "python"
    verl_python: _Given | None = None
    wait_seconds: Annotated[float, number(0, 1e9)] = 60

    @property
    def token(self) -> str | None:
        return os.environ.get(self.token_variable, "").strip() if self.token_variable else None


class Config(Spec):
    format_version: Version = FORMAT_VERSION
    ray_clusters: Table[Name, RayCluster] = Field(default_factory=dict)
    datasets: Table[Name, _Path] = Field(default_factory=dict)
    reward_functions: Table[Name, Annotated[Text, AfterValidator(_check_function)]] = Field(
        default_factory=dict
    )
    models: Table[Name, _Given] = Field(default_factory=dict)


def load_config(path: str | Path) -> Config:
    config = load_spec(Config, path)
    for name, cluster in config.ray_clusters.items():
        with within(field_path("ray_clusters", name, "token_variable"), source=str(path)):
            if (token := cluster.token) is not None and not (
                token and token.isascii() and token.isprintable()
            ):
                # Not shown, in case the token itself was written there.
                raise InputError("names a variable that holds no token; set it to the cluster's")
    return config
