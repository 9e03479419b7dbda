"""The user's reward function: where it is, and how it is called."""

import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from hetrl.errors import InputError
from hetrl.inputs.paths import find_path
from hetrl.spec.wording import either, show

FIELD = "training.reward_function"


def missing_reward() -> InputError:
    return InputError("missing; add it, as in `reward_function: rewards.py:reward`, or a reward model", FIELD)


class PromptLike(Protocol):
    @property
    def content(self) -> object: ...

    @property
    def row(self) -> Mapping[str, Any]: ...


class LoadedReward:
    """A reward function, called with whichever of `prompt`, `response` and the row's columns it names."""

    def __init__(self, function: Callable[..., Any], name: str, field: str = FIELD) -> None:
        self.function, self._name, self._field = function, name, field
        parameters = inspect.signature(function).parameters.values()
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def __call__(self, prompt: PromptLike, response: str) -> float:
        with failure_named(response):
            result = self.function(**self.arguments(prompt.row, prompt.content, response))
        return finite(result, response)

    def arguments(self, row: Mapping[str, Any], prompt: object, response: str) -> dict[str, Any]:
        offered = {**row, "prompt": prompt, "response": response}
        return {key: value for key, value in offered.items() if self.takes_all or key in self.named}

    def check(self, columns: Collection[str]) -> None:
        """Check that data with these columns supplies the function's required arguments."""
        offered = list(dict.fromkeys(["prompt", "response", *columns]))
        for name, parameter in self.named.items():
            if name not in offered and parameter.default is parameter.empty:
                problem = f"{self._name} needs {show(name)}, which not every row has"
                raise InputError(f"{problem}; it can take {either(offered)}", self._field)


@dataclass(frozen=True)
class RewardFunction:
    """The location of a reward function or an environment, from which each worker loads it."""

    module: str  # or the absolute path of a file
    name: str
    folders: tuple[str, ...] = ()  # in which to look for a module too
    field: str = FIELD
    source: bytes | None = None  # of the file, for a node that cannot see it

    def with_source(self) -> Self:
        path = Path(self.module)
        return replace(self, source=path.read_bytes()) if path.is_absolute() else self

    def load(self) -> LoadedReward:
        path = Path(self.module)
        folders = (str(path.parent),) if path.is_absolute() else self.folders
        sys.path.extend(folder for folder in folders if folder not in sys.path)
        try:
            if path.is_absolute():
                spec = importlib.util.spec_from_file_location("hetrl_reward", path)
                assert spec
                module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                exec(compile(self.source or path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
            else:
                module = importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.module} cannot be loaded: {_raised(error)}", self.field) from None
        function = getattr(module, self.name, None)
        if not callable(function):
            problem = f"{self.module} has no function {show(self.name)}; give it as FILE.py:NAME"
            raise InputError(problem, self.field)
        return LoadedReward(function, self.name, self.field)


def split_name(given: str, field: str = FIELD) -> tuple[str, str]:
    """The file or module, and the function's name."""
    module, _, name = (
        given.rpartition(":") if ":" in given else (given, "", "reward" if field == FIELD else "step")
    )
    if not (module.endswith(".py") or all(part.isidentifier() for part in module.split("."))):
        raise InputError(f"expected FILE.py:NAME or MODULE:NAME, not {show(given)}", field)
    return module, name


def find_reward_function(given: str, folders: Sequence[Path], field: str = FIELD) -> RewardFunction:
    module, name = split_name(given, field)
    if module.endswith(".py"):
        return RewardFunction(str(find_path(module, folders)), name, field=field)
    return RewardFunction(module, name, tuple(map(str, folders)), field)


@contextmanager
def failure_named(response: str, field: str = FIELD) -> Iterator[None]:
    """Turn an exception from the reward function into an `InputError` that shows the response."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{_raised(error)}, for the response {show(response)}", field) from None


def finite(result: Any, response: str) -> float:
    if not hasattr(result, "__float__") or not math.isfinite(result):
        raise InputError(f"gave {show(result)} for {show(response)}; return a finite number", FIELD)
    return float(result)


def _raised(error: BaseException) -> str:
    """Describe an exception, with its innermost line in the user's own file."""
    stack, ours = traceback.extract_tb(error.__traceback__), Path(__file__).parents[1]
    frames = [f for f in stack if "importlib" not in f.filename and ours not in Path(f.filename).parents]
    places = [
        f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.filename == frames[0].filename
    ]
    return f"{type(error).__name__} ({error}){''.join(places[-1:])}"
