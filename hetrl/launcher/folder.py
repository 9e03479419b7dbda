"""A run's folder. Whatever must be whole is written under `scratch`, and then renamed into place."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hetrl.errors import InputError, RunError
from hetrl.spec.fields import FORMAT_VERSION
from hetrl.spec.metrics import METRICS_FILE, PLAN_FILE, RUN_FILE, StepRecord, read_metrics, read_record
from hetrl.spec.output import format_json, write_whole
from hetrl.spec.training import Training
from hetrl.spec.wording import show
from hetrl.spec.workload import Workload

TRACE_FILE = "trace.json"
_OURS = (METRICS_FILE, PLAN_FILE, TRACE_FILE, "checkpoints", "model", "scratch", "error.log")
_CHECKPOINT_FILE, _KEPT = "checkpoint.json", 2
# A checkpoint is of no use to a job that differs in one of these.
_WORKLOAD_KEYS = (
    "algorithm",
    "mode",
    "actor",
    "reference",
    "critic",
    "reward",
    "prompts_per_step",
    "responses_per_prompt",
    "updates_per_step",
)
_TRAINING_KEYS = ("data", "prompt_key", "shuffle", "seed", "optimizer", "reward_function")


class RunFolder:
    def __init__(self, path: Path, workload: Workload, training: Training) -> None:
        """It only looks. Raises `InputError` if the folder holds something else."""
        self.path = path.absolute()
        self.scratch, self.model = self.path / "scratch", self.path / "model"
        self._job = {key: getattr(workload, key) for key in _WORKLOAD_KEYS}
        self._job |= {f"training.{key}": getattr(training, key) for key in _TRAINING_KEYS}
        self._job["prompt_tokens.max"] = workload.prompt.max  # which decides the prompts that are left out
        self._check()

    @property
    def checkpoint(self) -> Path | None:
        """The latest."""
        return next(iter(self._checkpoints()), None)

    @property
    def steps_saved(self) -> int:
        return _step_of(self.checkpoint) if self.checkpoint else 0

    @property
    def has_latest_model(self) -> bool:
        return self.model.is_dir() and read_record(self.path / RUN_FILE).get("model_step") == self.steps_saved

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For this process alone."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                fcntl.flock(
                    stack.enter_context((self.path / ".lock").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
            except BlockingIOError:
                raise InputError(
                    f"another run is using {self.path}; stop it, or name another folder", "-o"
                ) from None
            except OSError as error:
                raise InputError(
                    f"{self.path} cannot be written ({error.strerror}); name another", "-o"
                ) from None
            self._check()
            if not (self.path / RUN_FILE).exists():
                _write_record(self.path / RUN_FILE)
            shutil.rmtree(self.scratch, ignore_errors=True)
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            try:
                self.scratch.mkdir(exist_ok=True)
                yield
            except OSError as error:
                raise RunError(
                    f"{error.filename or self.path} cannot be written ({error.strerror})"
                ) from None

    def rewind(self) -> None:
        """Forgets the steps since the latest checkpoint, which will be taken again."""
        saved = self.steps_saved
        write_whole(
            self.path / METRICS_FILE, "".join(_line(r) for r in read_metrics(self.path) if r.step <= saved)
        )

    def add(self, record: StepRecord) -> None:
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        with self._replacing(self.path / "checkpoints" / f"step-{step:06}") as draft:
            yield draft
            _write_record(draft / _CHECKPOINT_FILE, step=step, job=self._job)
        for old in self._checkpoints()[_KEPT:]:
            shutil.rmtree(old.rename(self._unused()))

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        with self._replacing(self.model) as draft:
            yield draft
        _write_record(self.path / RUN_FILE, model_step=self.steps_saved)

    @contextmanager
    def _replacing(self, target: Path) -> Iterator[Path]:
        (draft := self._unused()).mkdir()
        yield draft
        for folder, _, _ in os.walk(draft):
            _make_durable(Path(folder))
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            target.rename(self._unused())
        _make_durable(draft.rename(target).parent)

    def _unused(self) -> Path:
        """Workers of a driver that was killed may still be writing."""
        return self.scratch / secrets.token_hex(6)

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(found, key=_step_of, reverse=True)

    def _check(self) -> None:
        if not os.path.lexists(self.path / RUN_FILE):
            if theirs := [name for name in _OURS if os.path.lexists(self.path / name)]:
                raise InputError(f"{self.path} is not a run, but has {theirs[0]}; name another folder", "-o")
            return
        read_record(self.path / RUN_FILE)
        earlier = read_record(self.checkpoint / _CHECKPOINT_FILE).get("job") if self.checkpoint else self._job
        for key, value in self._job.items():
            if (found := earlier.get(key) if isinstance(earlier, dict) else None) != value:
                problem = f"{self.path} is a run whose {key} is {show(found)}, not {show(value)}"
                raise InputError(f"{problem}; name another folder", "-o")


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _line(record: StepRecord) -> str:
    return record.model_dump_json(exclude_none=True) + "\n"


def _write_record(path: Path, **fields: object) -> None:
    write_whole(path, format_json({"format_version": FORMAT_VERSION, **fields}) + "\n")


def _make_durable(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
