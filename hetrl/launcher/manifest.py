"""The run's manifest, `run.json`. It lists the files that the run wrote, and only those may be replaced."""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

from hetrl.errors import InputError, RunError
from hetrl.spec.fields import FORMAT_VERSION
from hetrl.spec.metrics import METRICS_FILE, PLAN_FILE, RUN_FILE, read_record
from hetrl.spec.output import write_whole
from hetrl.spec.plan import Plan
from hetrl.spec.wording import show

Engine = Literal["torch", "verl"]

TRACE_FILE, ERROR_FILE, LOG_FILE = "trace.json", "error.log", "verl.log"
CHECKPOINTS, MODEL = "checkpoints", "model"
DATA_DIGEST = "data_sha256"  # in a job

_WRITER, _LOCK_FILE, _SCRATCH = "hetrl apply", ".lock", "scratch"
_TEMPORARY = re.compile(r"hetrl-[0-9a-f]{12}")
_NAMES: dict[Engine, tuple[str, ...]] = {
    "torch": (METRICS_FILE, PLAN_FILE, TRACE_FILE, CHECKPOINTS, MODEL, _SCRATCH, ERROR_FILE),
    "verl": (LOG_FILE, PLAN_FILE, CHECKPOINTS, MODEL, _SCRATCH),
}
_INDEX = "model.safetensors.index.json"
_BESIDE_WEIGHTS = (
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer_config.json"),
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
)
_SAMPLE_BYTES = 2**20


class RunManifest:
    """Identifies files by a fingerprint of their contents, so the folder may be moved or copied."""

    def __init__(self, path: Path, engine: Engine, plan_path: str | None) -> None:
        """Writes nothing. Raises `InputError` if the folder holds something else."""
        self.path, self._engine, self._plan_path = path.absolute(), engine, plan_path
        self.scratch, self.model = self.path / _SCRATCH, self.path / MODEL
        self._read()

    def has_model_of(self, step: int) -> bool:
        has_files = all(os.path.lexists(self.path / name) for name in self._names_in(self.model))
        return self.fields.get("model_step") == step and self.model.is_dir() and has_files

    def check_replaceable(self) -> None:
        """Raise `InputError` if the run would have to overwrite a file that it did not write."""
        plan = [] if self._is_applied(self.path / PLAN_FILE) else [self.path / PLAN_FILE]
        self._check_ours(
            [*plan, self.model / "config.json", *(self.path / name for name in self._names_in(self.model))]
        )
        for folder in (self.model, self.scratch, self.path / CHECKPOINTS):
            if os.path.lexists(folder) and not folder.is_dir():
                raise overwrite_error(folder)

    def check_idle(self) -> None:
        """Raise if another run has the folder locked, which would otherwise look like a shortage of GPUs."""
        if (self.path / _LOCK_FILE).exists():
            with self._locked():
                pass

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the folder for this process. The caller repeats its own checks, and then calls `update`."""
        with self._locked(), ExitStack() as stack:
            self._read()
            self._clear_scratch()
            stack.callback(self._clear_scratch)
            try:
                self.scratch.mkdir(exist_ok=True)
                yield
            except OSError as error:
                raise RunError(
                    f"{error.filename or self.path} cannot be written ({error.strerror})"
                ) from None

    def update(self, **fields: object) -> None:
        self.fields |= fields
        head = {"format_version": FORMAT_VERSION, "written_by": _WRITER, "engine": self._engine}
        write_whole(
            self.path / RUN_FILE, json.dumps(self.fields | head | {"files": self._files}, indent=2) + "\n"
        )

    def claim(self, files: Mapping[Path, Path]) -> None:
        """Record each key as a file of this run, with the fingerprint of the file that it maps to."""
        for target, source in files.items():
            marks = [_fingerprint(source), *([_fingerprint(target)] if self.wrote(target) else [])]
            self._files[self._name(target)] = list(dict.fromkeys(filter(None, marks)))
        self.update()

    def remove(self, folder: Path) -> None:
        """Remove the files that the run wrote in `folder`."""
        names = self._names_in(folder)
        remove_files(filter(self.wrote, (self.path / name for name in names)), folder)
        for name in names:
            del self._files[name]
        self.update()

    def save_plan(self, plan: Plan) -> None:
        plan.save(temporary := temporary_path(self.scratch))
        target = self.path / PLAN_FILE
        if self._is_applied(target):
            if target.read_bytes() == temporary.read_bytes():
                return
            target = unused_path(target)
        self._check_ours([target])
        self.claim({target: temporary})
        temporary.replace(target)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Yield a temporary folder under `scratch`, which the caller renames once it is complete."""
        (temporary := temporary_path(self.scratch)).mkdir()
        yield temporary
        for folder, _, _ in os.walk(temporary):
            make_durable(Path(folder))

    @contextmanager
    def new_model(self, step: int) -> Iterator[Path]:
        with self.new_folder() as temporary:
            yield temporary
        files = {self.model / file.relative_to(temporary): file for file in files_in(temporary)}
        self._check_ours(files)
        self.update(model_step=None)
        self.remove(self.model)
        self.claim(files)
        if not os.path.lexists(self.model):
            temporary.rename(self.model)
        else:  # the user has put something there
            for target, file in files.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, target)
        make_durable(self.path)
        self.update(model_step=step)

    def check_job(self, earlier: object, job: Mapping[str, object]) -> None:
        """Refuse to resume another job's checkpoint. Older runs have no data digest to compare."""
        earlier = earlier if isinstance(earlier, dict) else {}
        for key, value in job.items():
            if key != DATA_DIGEST and (found := earlier.get(key)) != value:
                problem = f"{self.path} is a run whose {key} is {show(found)}, not {show(value)}"
                raise InputError(f"{problem}; name another folder", "-o")
        if job.get(DATA_DIGEST) and earlier.get(DATA_DIGEST) not in (None, job[DATA_DIGEST]):
            problem = f"the contents of the data have changed since the run in {self.path} trained on them"
            raise InputError(f"{problem}; restore the data, or name another folder", "-o")

    def _clear_scratch(self) -> None:
        with suppress(OSError):
            for path in self.scratch.iterdir():
                if _TEMPORARY.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
            self.scratch.rmdir()

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _names_in(self, folder: Path) -> list[str]:
        return [name for name in self._files if name.startswith(f"{self._name(folder)}/")]

    def wrote(self, path: Path) -> bool:
        return (marks := self._files.get(self._name(path))) is not None and _fingerprint(path) in marks

    def _check_ours(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if os.path.lexists(path) and not self.wrote(path):
                raise overwrite_error(path)

    def _is_applied(self, path: Path) -> bool:
        with suppress(OSError):
            return self._plan_path is not None and path.samefile(self._plan_path)
        return False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.path / _LOCK_FILE).open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is using {self.path}; stop it, or name another folder", "-o"
                ) from None
            except OSError as error:
                raise InputError(
                    f"{self.path} cannot be written ({error.strerror}); name another", "-o"
                ) from None
            yield

    def _read(self) -> None:
        self.fields: dict[str, Any] = {}
        self._files: dict[str, list[str]] = {}  # the fingerprints that each may have
        self.is_legacy = False  # whether it is of a HetRL that kept no list of its files
        found = _json_object(self.path / RUN_FILE)
        if found.get("written_by") == _WRITER:
            self.fields |= read_record(self.path / RUN_FILE)
            self._files = self.fields.pop("files", {})
            engine = self.fields.get("engine")
        elif engine := self._legacy_engine(found):
            self.is_legacy = True
            self._adopt(found)
        else:
            for name in (RUN_FILE, *_NAMES[self._engine]):
                if os.path.lexists(self.path / name):
                    raise InputError(f"{self.path} is not a run, but has {name}; name another folder", "-o")
        if engine not in (None, self._engine):
            problem = f"{self.path} holds a run of the {engine} engine"
            raise InputError(f"{problem}; name another folder", "-o")

    def _legacy_engine(self, found: Mapping[str, Any]) -> Engine | None:
        """The engine of a run from before manifests listed files, judged by the files beside `run.json`."""
        has_plan = {"cluster", "workload", "tasks"} <= _json_object(self.path / PLAN_FILE).keys()
        if not os.path.lexists(self.path / RUN_FILE):
            return "verl" if has_plan and (self.path / LOG_FILE).is_file() else None
        if found.keys() - {"model_step"} != {"format_version"}:
            return None
        has_steps = any(self.path.glob(f"{CHECKPOINTS}/step-*/checkpoint.json"))
        if (
            has_steps
            or (has_plan and (self.path / METRICS_FILE).is_file())
            or (self.path / _LOCK_FILE).exists()
        ):
            read_record(self.path / RUN_FILE)
            return "torch"
        return None

    def _adopt(self, found: Mapping[str, Any]) -> None:
        """Build the file list of such a legacy run."""
        files = [self.path / PLAN_FILE] if "tasks" in _json_object(self.path / PLAN_FILE) else []
        files += [self.path / LOG_FILE] if self._engine == "verl" else []
        shards = _json_object(self.model / _INDEX).get("weight_map")
        if "model_step" in found and isinstance(shards, dict):
            names = {_INDEX, *_BESIDE_WEIGHTS, *map(str, shards.values())}
            files += [file for file in self.model.iterdir() if file.name in names]
            self.fields["model_step"] = found["model_step"]
        self._files = {self._name(file): [mark] for file in files if (mark := _fingerprint(file))}


def temporary_path(scratch: Path) -> Path:
    """A fresh path each time, since workers of a driver that was killed may still be writing."""
    return scratch / f"hetrl-{secrets.token_hex(6)}"


def overwrite_error(path: Path) -> InputError:
    problem = f"{path} is not as this run wrote it, and would be replaced"
    return InputError(f"{problem}; move it, or name another folder", "-o")


def unused_path(path: Path) -> Path:
    """Return `path` if it is free, or else the first free one of NAME-1, NAME-2 and so on."""
    paths = (path.with_stem(f"{path.stem}-{number}") if number else path for number in count())
    return next(each for each in paths if not os.path.lexists(each))


def files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def remove_files(files: Iterable[Path], folder: Path) -> None:
    """Remove files, and the folders that this leaves empty, up to `folder` itself."""
    for file in files:
        file.unlink()
        with suppress(OSError):
            for parent in (parent for parent in file.parents if parent.is_relative_to(folder)):
                parent.rmdir()


def make_durable(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fingerprint(path: Path) -> str | None:
    """The file's size and a digest of its start, middle and end. Weights take too long to read whole."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            size, digest = path.stat().st_size, hashlib.sha256()
            with path.open("rb") as file:
                for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
            return f"{size}:{digest.hexdigest()[:16]}"
    return None


def _json_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if it holds anything else."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}
