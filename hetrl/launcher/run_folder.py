"""The folder of a run of the torch engine: its metrics, checkpoints and trace."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from hetrl.backends.torch.engine.step_report import StepReport
from hetrl.errors import InputError
from hetrl.inputs.paths import contents_digest, find_path, search_folders
from hetrl.launcher.manifest import (
    CHECKPOINTS,
    DATA_DIGEST,
    TRACE_FILE,
    RunManifest,
    files_in,
    make_durable,
    overwrite_error,
    remove_files,
)
from hetrl.spec.fields import FORMAT_VERSION
from hetrl.spec.metrics import KEPT_CHECKPOINTS, METRICS_FILE, StepRecord, read_metrics, read_record
from hetrl.spec.output import format_json, write_whole
from hetrl.spec.training import Training
from hetrl.spec.workload import Workload

_TRACE_START, _TRACE_END = '{"traceEvents": [\n{"name": "trace", "ph": "M", "pid": 0}', "\n]}\n"
_CHECKPOINT_FILE, _SKIPPED = "checkpoint.json", "skipped_prompts"
_IN_CHECKPOINT = re.compile(
    r"(actor|critic)/(weights|exp_avg|exp_avg_sq)/model(-\d{5}\.safetensors|\.safetensors\.index\.json)"
    r"|next-batch\.safetensors"
)
# These grow with each step, so they are known by how they start.
_STARTS = {
    METRICS_FILE: rb'\{"step":\d+,"reward":[^,]+,"step_seconds":',
    TRACE_FILE: re.escape(_TRACE_START.encode()),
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
_TRAINING_KEYS = ("data", "prompt_key", "shuffle", "seed", "optimizer", "reward_function", "environment")


class RunFolder:
    def __init__(
        self, path: Path, workload: Workload, training: Training, plan_path: str | None = None
    ) -> None:
        """Writes nothing. Raises `InputError` if the folder holds something else."""
        self.manifest = RunManifest(path, "torch", plan_path)
        self.path = self.manifest.path
        self._job = {key: getattr(workload, key) for key in _WORKLOAD_KEYS}
        self._job |= {f"training.{key}": getattr(training, key) for key in _TRAINING_KEYS}
        self._job["prompt_tokens.max"] = workload.prompt.max  # which decides the prompts that are left out
        self._job["lora.rank"] = workload.lora and workload.lora.rank
        if training.data:
            self._job[DATA_DIGEST] = contents_digest([find_path(training.data, search_folders(plan_path))])
        self._check_job()

    @property
    def checkpoint(self) -> Path | None:
        """The latest checkpoint."""
        return next(iter(self._checkpoints()), None)

    @property
    def steps_saved(self) -> int:
        return _step_of(self.checkpoint) if self.checkpoint else 0

    @property
    def skipped_prompts(self) -> list[int]:
        """The positions of prompts that the checkpoint was not trained on, though a later one was."""
        found = read_record(self.checkpoint / _CHECKPOINT_FILE).get(_SKIPPED, []) if self.checkpoint else []
        if not (isinstance(found, list) and all(type(own) is int and own >= 0 for own in found)):
            raise InputError(
                "is not as the run wrote it; restore it from a copy", _SKIPPED, str(self.checkpoint)
            )
        return found

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of each hub model that the checkpoint was trained with."""
        return dict(self.manifest.fields.get("revisions", {})) if self.checkpoint else {}

    def check_replaceable(self) -> None:
        """Raise `InputError` if the run would have to overwrite a file that it did not write."""
        self.manifest.check_replaceable()
        for name, start in _STARTS.items():
            if os.path.lexists(path := self.path / name) and not _starts_with(path, start):
                raise overwrite_error(path)
        saved = self.steps_saved
        for path in self.path.glob(f"{CHECKPOINTS}/step-*"):
            if re.fullmatch(r"step-[0-9]{6,}", path.name) and _step_of(path) > saved:
                raise overwrite_error(path)

    @contextmanager
    def opened(self, revisions: Mapping[str, str] | None = None) -> Iterator[None]:
        """Lock the folder for this process, and record the commits of its hub models."""
        with self.manifest.opened():
            self._check_job()
            self.check_replaceable()
            self.manifest.update(job=self._job, **({"revisions": revisions} if revisions else {}))
            yield

    def rewind(self) -> None:
        """Drop the metrics of steps after the latest checkpoint, which will be run again."""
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
    def new_checkpoint(self, step: int, skipped_prompts: Sequence[int] = ()) -> Iterator[Path]:
        with self.manifest.new_folder() as temporary:
            yield temporary
            fields = {"format_version": FORMAT_VERSION, "step": step, "job": self._job}
            fields |= {_SKIPPED: skipped_prompts} if skipped_prompts else {}
            write_whole(temporary / _CHECKPOINT_FILE, format_json(fields) + "\n")
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        make_durable(temporary.rename(self.path / CHECKPOINTS / f"step-{step:06}").parent)
        for old in self._checkpoints()[KEPT_CHECKPOINTS:]:
            if not old.is_symlink():
                ours = [
                    file
                    for file in files_in(old)
                    if _IN_CHECKPOINT.fullmatch(file.relative_to(old).as_posix())
                ]
                remove_files([old / _CHECKPOINT_FILE, *ours], old)

    def new_model(self) -> AbstractContextManager[Path]:
        return self.manifest.new_model(self.steps_saved)

    def _checkpoints(self) -> list[Path]:
        folders = (path.parent for path in self.path.glob(f"{CHECKPOINTS}/*/{_CHECKPOINT_FILE}"))
        return sorted(
            (f for f in folders if re.fullmatch(r"step-[0-9]+", f.name)), key=_step_of, reverse=True
        )

    def _check_job(self) -> None:
        if self.checkpoint:
            self.manifest.check_job(read_record(self.checkpoint / _CHECKPOINT_FILE).get("job"), self._job)
        elif self.manifest.fields.get("model_step") and "job" in self.manifest.fields:
            self.manifest.check_job(self.manifest.fields["job"], self._job)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _line(record: StepRecord) -> str:
    return record.model_dump_json(exclude_none=True) + "\n"


def _starts_with(path: Path, pattern: bytes) -> bool:
    """Whether the file starts with `pattern`, or is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return not head or bool(re.match(pattern, head))


class Trace:
    """A Chrome trace, with a process for each node and a thread for each GPU.

    It is valid JSON after every step. Each event has its own line, so a torn file loses only its end.
    """

    def __init__(self, path: Path, steps_done: int) -> None:
        """Open the trace, dropping any steps after `steps_done`."""
        self._path, self._named = path, set[str]()
        kept = [event for event in _events(path) if event["args"].get("step", 0) <= steps_done]
        self._now = max((event["ts"] + event["dur"] for event in kept if "dur" in event), default=0)
        write_whole(path, _TRACE_START + "".join(f",\n{json.dumps(event)}" for event in kept) + _TRACE_END)

    def add(self, step: int, seconds: float, reports: Mapping[str, StepReport]) -> None:
        """Append a step directly after the last one, whatever time passed between them."""
        events: list[dict[str, Any]] = []
        for gpu, report in reports.items():
            node, _, index = gpu.partition(":")
            where = {"pid": crc32(node.encode()) >> 1, "tid": int(index)}
            if gpu not in self._named:
                names = {"process_name": node, "thread_name": gpu}
                events += [
                    {"name": key, "ph": "M", **where, "args": {"name": name}} for key, name in names.items()
                ]
            for name, (start, end) in report.spans.items():
                times = {"ts": self._now + round(1e6 * start), "dur": round(1e6 * (end - start))}
                events.append({"name": name, "ph": "X", **times, **where, "args": {"step": step}})
        self._named.update(reports)
        self._now += round(1e6 * seconds)
        with self._path.open("r+b") as file:
            file.seek(-len(_TRACE_END), os.SEEK_END)
            file.write(("".join(f",\n{json.dumps(event)}" for event in events) + _TRACE_END).encode())


def _events(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            if isinstance(event := json.loads(line.rstrip(b",")), dict) and "args" in event:
                yield event
