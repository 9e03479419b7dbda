"""The service's settings, and its configuration file: all that a run may use, which requests pick by name."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.fields import FORMAT_VERSION, Name, Table, Text, Version, number
from hetrl.spec.load import load_spec
from hetrl.spec.text_files import detect_encoding
from hetrl.spec.wording import field_path, show, unreadable, within

TOKEN_VARIABLE = "HETRL_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1024}")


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


def _check_printable(text: str) -> str:
    if not text or not text.isprintable():
        raise InputError(f"{show(text)} is empty or has a control character; correct or remove it")
    return text


def _check_absolute(path: str) -> str:
    """A job starts in a folder that Ray makes for it, and later removes."""
    if not PurePosixPath(_check_printable(path)).is_absolute():
        raise InputError(f"{show(path)} is not an absolute path; give it in full, as Ray's nodes see it")
    return path


def _check_function(function: str) -> str:
    file = function.rpartition(":")[0] or function
    if file.endswith(".py"):
        _check_absolute(file)
    return _check_printable(function)


_Printable = Annotated[Text, AfterValidator(_check_printable)]
_Path = Annotated[Text, AfterValidator(_check_absolute)]
_Function = Annotated[Text, AfterValidator(_check_function)]


class RayCluster(Spec):
    address: Annotated[Text, AfterValidator(_check_address)] = Field(examples=["http://127.0.0.1:8265"])
    runs_folder: _Path = Field(examples=["/shared/runs"])
    token_variable: _Printable | None = None
    python: _Printable = "python"
    verl_python: _Printable | None = None
    wait_seconds: Annotated[float, number(0, 1e9)] = 60

    @property
    def token(self) -> str | None:
        return os.environ.get(self.token_variable, "").strip() if self.token_variable else None


class Config(Spec):
    format_version: Version = FORMAT_VERSION
    ray_clusters: Table[Name, RayCluster] = Field(default_factory=dict)
    datasets: Table[Name, _Path] = Field(default_factory=dict)
    reward_functions: Table[Name, _Function] = Field(default_factory=dict)
    environments: Table[Name, _Function] = Field(default_factory=dict)
    models: Table[Name, _Printable] = Field(default_factory=dict)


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


@dataclass(frozen=True)
class Settings:
    """The options of `hetrl serve`."""

    data_dir: Path
    config: Config = field(default_factory=Config)
    token: str | None = field(default=None, repr=False)
    workers: int = 2
    queue: int = 32

    @property
    def secrets(self) -> list[str]:
        tokens = [self.token, *(cluster.token for cluster in self.config.ray_clusters.values())]
        return [token for token in tokens if token]


def read_token(path: str | None) -> str | None:
    """Read it from a file or the environment. Every user of the machine could see an argument."""
    if path is None:
        source, text = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    else:
        try:
            with Path(path).open("rb") as file:
                data = file.read(8192)
        except (OSError, ValueError) as error:
            raise unreadable(path, error, "a file that holds the token") from None
        source, text = path, data.decode(detect_encoding(data), "replace")
    if text is not None and not _TOKEN.fullmatch(text := text.strip()):
        problem = (
            "a token is 16 to 1,024 ASCII characters with no space; make one with `openssl rand -hex 32`"
        )
        raise InputError(problem, source=source)
    return text
