"""How the service is set up."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from hetrl.api.config import Config
from hetrl.errors import InputError
from hetrl.spec.wording import unreadable

TOKEN_VARIABLE = "HETRL_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1024}")


@dataclass(frozen=True)
class Settings:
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
    """Never from an argument, which every user of the machine can see."""
    if path is None:
        source, text = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    else:
        try:
            with Path(path).open("rb") as file:
                data = file.read(8192)
        except (OSError, ValueError) as error:
            raise unreadable(path, error, "a file that holds the token") from None
        source, text = path, data.decode(json.detect_encoding(data), "replace")
    if text is not None and not _TOKEN.fullmatch(text := text.strip()):
        problem = (
            "a token is 16 to 1,024 ASCII characters with no space; make one with `openssl rand -hex 32`"
        )
        raise InputError(problem, source=source)
    return text
