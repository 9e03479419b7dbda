"""The folder of a run of the torch engine: its metrics and checkpoints."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from hetrl.inputs.paths import contents_digest, find_path, search_folders
from hetrl.launcher.record import (
    CHECKPOINTS,
    DATA_DIGEST,
    TRACE_FILE,
    RunRecord,
    files_in,
    in_the_way,
    make_durable,
    remove_files,
)
from hetrl.launcher.trace import TRACE_START
from hetrl.spec.fields import FORMAT_VERSION
from hetrl.spec.metrics import KEPT_CHECKPOINTS, METRICS_FILE, StepRecord, read_metrics, read_record
from hetrl.spec.output import format_json, write_whole
from hetrl.spec.training import Training
from hetrl.spec.workload import Workload

_CHECKPOINT_FILE = "checkpoint.json"
_IN_CHECKPOINT = re.compile(
    r"(actor|critic)/(weights|exp_avg|exp_avg_sq)/model(-\d{5}\.safetensors|\.safetensors\.index\.json)"
    r"|next-batch\.safetensors"
)
# These grow with each step, so they are known by how they start.
_STARTS = {
    METRICS_FILE: rb'\{"step":\d+,"reward":[^,]+,"step_seconds":',
    TRACE_FILE: re.escape(TRACE_START.encode()),
}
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
    def __init__(
        self, path: Path, workload: Workload, training: Training, plan_path: str | None = None
    ) -> None:
        """It only looks. Raises `InputError` if the folder holds something else."""
        self.record = RunRecord(path, "torch", plan_path)
        self.path = self.record.path
        self._job = {key: getattr(workload, key) for key in _WORKLOAD_KEYS}
        self._job |= {f"training.{key}": getattr(training, key) for key in _TRAINING_KEYS}
        self._job["prompt_tokens.max"] = workload.prompt.max  # which decides the prompts that are left out
        if training.data:
            self._job[DATA_DIGEST] = contents_digest([find_path(training.data, search_folders(plan_path))])
        self._check_job()

    @property
    def checkpoint(self) -> Path | None:
        """The latest."""
        return next(iter(self._checkpoints()), None)

    @property
    def steps_saved(self) -> int:
        return _step_of(self.checkpoint) if self.checkpoint else 0

    def check_replaceable(self) -> None:
        """Before any work is done whose results could not be kept."""
        self.record.check_replaceable()
        for name, start in _STARTS.items():
            if os.path.lexists(path := self.path / name) and not _starts_with(path, start):
                raise in_the_way(path)
        saved = self.steps_saved
        for path in self.path.glob(f"{CHECKPOINTS}/step-*"):
            if re.fullmatch(r"step-[0-9]{6,}", path.name) and _step_of(path) > saved:
                raise in_the_way(path)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For this process alone."""
        with self.record.opened():
            self._check_job()
            self.check_replaceable()
            self.record.update(job=self._job)
            yield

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
        with self.record.new_folder() as draft:
            yield draft
            fields = {"format_version": FORMAT_VERSION, "step": step, "job": self._job}
            write_whole(draft / _CHECKPOINT_FILE, format_json(fields) + "\n")
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        make_durable(draft.rename(self.path / CHECKPOINTS / f"step-{step:06}").parent)
        for old in self._checkpoints()[KEPT_CHECKPOINTS:]:
            if not old.is_symlink():
                ours = [
                    file
                    for file in files_in(old)
                    if _IN_CHECKPOINT.fullmatch(file.relative_to(old).as_posix())
                ]
                remove_files([old / _CHECKPOINT_FILE, *ours], old)

    def new_model(self) -> AbstractContextManager[Path]:
        return self.record.new_model(self.steps_saved)

    def _checkpoints(self) -> list[Path]:
        folders = (path.parent for path in self.path.glob(f"{CHECKPOINTS}/*/{_CHECKPOINT_FILE}"))
        return sorted(
            (f for f in folders if re.fullmatch(r"step-[0-9]+", f.name)), key=_step_of, reverse=True
        )

    def _check_job(self) -> None:
        if self.checkpoint:
            self.record.check_job(read_record(self.checkpoint / _CHECKPOINT_FILE).get("job"), self._job)
        elif self.record.fields.get("model_step") and "job" in self.record.fields:
            self.record.check_job(self.record.fields["job"], self._job)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _line(record: StepRecord) -> str:
    return record.model_dump_json(exclude_none=True) + "\n"


def _starts_with(path: Path, pattern: bytes) -> bool:
    """Or is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return not head or bool(re.match(pattern, head))
