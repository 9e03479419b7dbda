"""The folder of a run of verl: where it saves, what it may resume from, and its log.

It goes by the final list of overrides, so it serves a workload's plan and a user's own launch alike.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.settings import Settings, is_megatron
from hetrl.errors import InputError
from hetrl.inputs.paths import contents_digest, find_path
from hetrl.launcher.manifest import CHECKPOINTS, DATA_DIGEST, LOG_FILE, RunManifest, files_in, unused_path
from hetrl.launcher.verl.extra_overrides import resolved
from hetrl.spec.metrics import KEPT_CHECKPOINTS, PLAN_FILE
from hetrl.spec.training import Training
from hetrl.spec.wording import show

_TRACKER = "latest_checkpointed_iteration.txt"
_OWNER = "hetrl-run-id"  # in a folder of checkpoints that lies outside its run's
_LOG_HEAD = "# The log of verl, as hetrl apply ran it\n"
# A checkpoint is of no use to a job that differs in one of these. Each has verl's default.
_JOB: dict[str, object] = {
    f"{keys.MODEL}.path": None,
    f"{keys.MODEL}.lora_rank": 0,
    "critic.model.path": None,
    "algorithm.adv_estimator": "gae",
    "algorithm.use_kl_in_reward": False,
    f"{keys.ACTOR}.use_kl_loss": False,
    keys.BATCH: 1024,
    keys.MINI_BATCH: 256,
    f"{keys.ROLLOUT}.n": 1,
    "data.prompt_key": "prompt",
    "data.shuffle": True,
    "data.seed": None,
    "data.max_prompt_length": 512,
    "data.train_max_samples": -1,
    f"{keys.REWARD}.model_path": None,
    f"{keys.REWARD_FUNCTION}.path": None,
    f"{keys.REWARD_FUNCTION}.name": "compute_score",
    "reward.reward_manager.name": "naive",
}
_MEGATRON_SIZES = (keys.TENSOR, keys.PIPELINE, keys.EXPERT)


class VerlFolder:
    def __init__(
        self,
        path: Path,
        plan_path: str,
        settings: Settings,
        earlier: Callable[[Path], Settings],
        experiment: dict[str, object],
        start: Path,
    ) -> None:
        """Writes nothing. Raises `InputError` if the folder holds something else.

        `earlier` gives the settings of a plan's file, where a folder has only that to tell its job.
        `experiment` are further settings that may not change within a run. verl starts in `start`.
        """
        self.manifest = RunManifest(path, "verl", plan_path)
        self._values, self._earlier = settings.final_values, earlier
        self._job, self._layout, self._start = experiment | _job(settings), _layout(settings), start
        self.warnings: list[str] = []
        self.log = self.manifest.path / LOG_FILE
        self._resumes = self._values.get(keys.RESUME, "auto") == "auto"
        self._inspect()

    @property
    def supplied(self) -> dict[str, object]:
        """The overrides that `apply` adds, so that the run saves checkpoints where they can be found."""
        values = self._values
        supplied: dict[str, object] = {keys.SAVE_FOLDER: str(self.checkpoints)}
        if keys.RESUME not in values:
            supplied[keys.RESUME] = "auto"
        if not (isinstance(every := values.get(keys.SAVE_EVERY, -1), str) or _whole(every) > 0):
            supplied[keys.SAVE_EVERY] = Training().checkpoint_every
            supplied |= {key: KEPT_CHECKPOINTS for key in keys.KEPT_CHECKPOINTS if key not in values}
        return supplied

    @property
    def steps_saved(self) -> int:
        with suppress(OSError, ValueError):
            step = int((self.checkpoints / _TRACKER).read_text())
            return step if self.checkpoint(step).is_dir() else 0
        return 0

    @property
    def is_finished(self) -> bool:
        if not (saved := self.steps_saved):
            return False
        steps = _whole(self._values.get(keys.STEPS))
        return self.manifest.fields.get("finished") == self._length(saved) or (
            self._resumes and 0 < steps <= saved
        )

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"global_step_{step}"

    def check_resumable(self) -> None:
        """verl's checkpoints are shards, which only the layout that wrote them can read."""
        earlier = (
            self.manifest.fields.get("layout", {}) if self._resumes and self.steps_saved in self._own else {}
        )
        for key, value in self._layout.items():
            if earlier.get(key, value) != value:
                sizes = f"{show(earlier[key])}, not {show(value)}"
                problem = f"verl resumes {self.manifest.path} only with {key} {sizes}"
                remedy = f"apply {self.manifest.path / PLAN_FILE}, or name another folder"
                raise InputError(f"{problem}; {remedy}", "-o")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the folder for this process."""
        with self.manifest.opened():
            self._inspect()
            self.manifest.update()
            with _held(self.checkpoints):
                yield

    @contextmanager
    def training(self) -> Iterator[Callable[[str], None]]:
        """Track checkpoints while verl runs. Yield a callback for each line of its log."""
        before, seen = self._steps(), self.steps_saved
        inside = self.checkpoints.is_relative_to(self.manifest.path)
        folder = self.checkpoints.relative_to(self.manifest.path) if inside else self.checkpoints
        self.manifest.update(
            job=self._job, layout=self._layout, checkpoints=str(folder), finished=None, running=sorted(before)
        )

        if not inside:
            self.manifest.update(id=self.manifest.fields.get("id") or secrets.token_hex(8))
            (self.checkpoints / _OWNER).write_text(self.manifest.fields["id"])
        if not (self._resumes and seen):  # so the model's step may be saved again, with other weights
            self.manifest.update(model_step=None)

        def note() -> None:
            nonlocal seen
            if (saved := self.steps_saved) and saved != seen:
                seen = saved
                self._note_checkpoint(saved)

        with self._new_log() as log:

            def on_line(line: str) -> None:
                log.write(f"{line}\n")
                note()

            try:
                yield on_line
            finally:
                note()
                self._own |= self._steps() - before  # one may be half written
                self.manifest.update(steps=sorted(self._own), running=None)
        self.manifest.update(finished=self._length(self.steps_saved))

    def _length(self, saved: int) -> list[object]:
        return [saved, self._values.get(keys.STEPS), self._values.get(keys.EPOCHS)]

    def _steps(self) -> set[int]:
        names = (re.fullmatch(r"global_step_([0-9]+)", path.name) for path in self.checkpoints.glob("*"))
        return {int(name[1]) for name in names if name}

    def _inspect(self) -> None:
        manifest, fields = self.manifest, self.manifest.fields
        if manifest.is_legacy and (manifest.path / CHECKPOINTS).is_dir():
            self.checkpoints, earlier = manifest.path / CHECKPOINTS, self._earlier(manifest.path / PLAN_FILE)
            job = _job(earlier) | {keys.SAVE_FOLDER: self._job[keys.SAVE_FOLDER], DATA_DIGEST: None}
            job[keys.TRAIN_FILES] = job[keys.TRAIN_FILES] or self._job[keys.TRAIN_FILES]  # given after --
            fields |= {"job": job, "layout": _layout(earlier), "checkpoints": CHECKPOINTS}
            fields["steps"] = sorted(self._steps())

        self._own: set[int] = set(fields.get("steps", ()))
        if "checkpoints" in fields:
            self.checkpoints = manifest.path / fields["checkpoints"]
            if fields.get("running") is not None:  # it was killed before it could list them
                self._own |= self._steps() - set(fields["running"])
            self._own &= self._steps()
        if self._own or fields.get("finished"):
            self._check_job(fields["job"])
        elif self._values.get(keys.SAVE_FOLDER):
            self.checkpoints = find_path(resolved(self._values, keys.SAVE_FOLDER), [self._start])
        else:
            self.checkpoints = manifest.path / CHECKPOINTS
        fields["steps"] = sorted(self._own)
        if theirs := self._steps() - self._own:
            self._check_others(max(theirs))

    def _check_others(self, step: int) -> None:
        """Check the latest checkpoint that this run did not write. It may be resumed, but not overwritten."""
        mode, owner = self._values.get(keys.RESUME), self.checkpoints / _OWNER
        problem = f"{self.checkpoints} holds global_step_{step}, which this run did not write"
        remedy = f"give another {keys.SAVE_FOLDER} after --"
        if owner.is_file() and owner.read_text() != self.manifest.fields.get("id"):
            raise InputError(f"{problem}, but another; {remedy}")
        if mode not in ("auto", "resume_path"):
            raise InputError(f"{problem}; {remedy}, or {keys.RESUME}=auto to go on from it")
        named = re.search(r"global_step_([0-9]+)/*$", str(self._values.get("trainer.resume_from_path")))
        start = max(self._own, default=self.steps_saved) if mode == "auto" else int(named[1]) if named else 0
        if step > start:
            raise InputError(f"{problem}, and could write over; {remedy}")
        if not self._own:
            self.warnings[:] = [
                f"As {keys.RESUME} asks, verl resumes from step {start}, which this run did not take."
            ]

    def _check_job(self, earlier: Mapping[str, object]) -> None:
        """Refuse another job's folder. The data's path may differ if its digest is known."""
        is_known = earlier.get(DATA_DIGEST) and self._job[DATA_DIGEST]
        job = dict.fromkeys(earlier) | self._job
        job = {key: value for key, value in job.items() if not (is_known and key == keys.TRAIN_FILES)}
        self.manifest.check_job(earlier, job)

    def _note_checkpoint(self, step: int) -> None:
        """Record a new checkpoint and prune old ones. verl prunes only those saved since it started."""
        self._own.add(step)
        self.manifest.update(steps=sorted(self._own))
        kept = [_whole((self._values | self.supplied).get(key)) for key in keys.KEPT_CHECKPOINTS]
        if self.checkpoints == self.manifest.path / CHECKPOINTS and min(kept) > 0:
            self.manifest.claim({file: file for file in files_in(self.checkpoint(step))})
            for old in sorted(each for each in self._own if each <= step)[: -max(kept)]:
                self.manifest.remove(self.checkpoint(old))

    def _new_log(self) -> TextIO:
        """Open a new log. An earlier one becomes verl-1.log and so on; a user's own file keeps its name."""
        if self.log.is_file() and (self.manifest.wrote(self.log) or _is_log(self.log)):
            self.log.rename(unused_path(self.log))
        self.log = unused_path(self.log)
        log = self.log.open("x", buffering=1, encoding="utf-8")
        log.write(_LOG_HEAD)
        return log


def _job(settings: Settings) -> dict[str, object]:
    values = settings.final_values
    files = values.get(keys.TRAIN_FILES)
    names = files if isinstance(files, list) else [files] if files else []
    return {key: values.get(key, default) for key, default in _JOB.items()} | {
        "mode": "sync" if values.get(keys.MODE, "sync") == "sync" else "async",
        keys.SAVE_FOLDER: values.get(keys.SAVE_FOLDER),
        keys.TRAIN_FILES: files,
        DATA_DIGEST: contents_digest(find_path(str(name), [Path.cwd()]) for name in names),
    }


def _layout(settings: Settings) -> dict[str, object]:
    values = settings.final_values
    roles = [keys.ROLES["actor"], keys.ROLES["critic"]]
    if is_megatron(settings):
        sizes = (f"{role.megatron}.{size}" for role in roles for size in _MEGATRON_SIZES)
        return {"the backend": "Megatron"} | {key: values.get(key, 1) for key in sizes}
    gpus = _whole(values.get("trainer.nnodes", 1)) * _whole(values.get("trainer.n_gpus_per_node", 8))
    layout = {"the backend": values.get(f"{keys.ACTOR}.strategy", "fsdp"), "the trainer's GPU count": gpus}
    for key in (f"{role.fsdp}.fsdp_size" for role in roles):
        layout[key] = size if 0 < (size := _whole(values.get(key))) < gpus else -1
    return layout


def _whole(value: object) -> int:
    return value if isinstance(value, int) else 0


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LOG_HEAD)) == _LOG_HEAD.encode()


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Lock a checkpoint folder against runs with another -o, where the storage supports locks."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        except OSError as error:
            raise InputError(
                f"{folder} cannot be written ({error.strerror}); name another", keys.SAVE_FOLDER
            ) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is using {folder}; stop it, or name another", keys.SAVE_FOLDER
            ) from None
        except OSError:
            pass
        yield
