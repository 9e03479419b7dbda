"""Runs a plan on verl, in a separate Python. This process needs neither verl nor Ray."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.changes import is_listed
from hetrl.backends.verl.export import export
from hetrl.backends.verl.job_overrides import missing
from hetrl.backends.verl.learning import NO_DATA
from hetrl.backends.verl.text.settings import Settings, is_megatron, key_of
from hetrl.errors import InputError, RunError
from hetrl.inputs.paths import search_folders
from hetrl.launcher import verl_main
from hetrl.launcher.claims import Claim
from hetrl.launcher.connection import check_listening
from hetrl.launcher.entrypoint import RayTarget
from hetrl.launcher.verl.extra_overrides import (
    change_warnings,
    extended,
    with_absolute_paths,
    with_supplied,
)
from hetrl.launcher.verl.folder import VerlFolder
from hetrl.launcher.verl.launch_command import launch_command
from hetrl.launcher.verl_process import follow
from hetrl.nodes.listing import Queued
from hetrl.nodes.matching import LiveNode
from hetrl.spec.load import load_plan
from hetrl.spec.plan import Plan
from hetrl.spec.wording import within
from hetrl.verl import VERSION
from hetrl.verl.hook import MODULE, RUN_ID_VARIABLE, WAIT_VARIABLE, merged
from hetrl.verl.placement import PoolName

_REFUSAL = f"{InputError.__module__}.{InputError.__name__}: "  # as verl's traceback ends
_NOT_EXPERIMENT = ("trainer.", "ray_kwargs.", "global_profiler.", "hydra.", "data.val_")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


class VerlRun:
    def __init__(
        self,
        plan: Plan,
        plan_path: str,
        target: RayTarget,
        output: Path,
        python: str,
        steps: int | None,
        extra: Sequence[str],
    ) -> None:
        """It starts nothing. Raises `InputError` for a plan, an override or a folder that cannot be used."""
        with within(source=plan_path):
            self._export = launch_command(plan, plan_path, extra)
        if not target.address:
            remedy = "start Ray from verl's environment on each node, and give --ray"
            raise InputError(f"cannot run verl, which needs the very GPUs of the plan; {remedy}", "--local")
        self._plan, self._address = plan, target.address
        # verl may start in another folder.
        self._python = str(Path(python).absolute()) if os.sep in python else python
        self._wait = target.wait_seconds
        self._start = Path(self._export.folder).absolute()
        planned = list(filter(key_of, self._export.overrides))
        if plan.launch:
            planned = with_absolute_paths(planned, [self._start, Path(plan.launch.path).parent])
        self._planned, extra = planned, with_absolute_paths(extra, [Path.cwd()])
        # verl also stops when its epochs run out, and an epoch has at least one step.
        length = {keys.STEPS: steps, keys.EPOCHS: steps} if steps else {}
        length = {key: value for key, value in length.items() if key not in Settings.of(extra).final_values}
        self._settings = _settings(planned, [*extra, *(f"{key}={steps}" for key in length)])
        self._values = self._settings.final_values
        _check_saves_weights(self._values)
        lacks = [] if plan.launch else list(missing(plan.workload))
        for lack in (each for each in lacks if not any(map(self._values.get, each.overrides))):
            raise InputError(f"{lack.problem}. Overrides go after --", "workload", plan_path)

        def earlier(path: Path) -> Settings:
            return _settings(export(load_plan(path), search_folders(plan_path)).overrides, extra)

        own = _experiment(planned) if plan.launch else {}
        self.folder = VerlFolder(output, plan_path, self._settings, earlier, own, self._start)
        self._extra, self._length = extra, length
        warnings = [*self._export.warnings, *change_warnings(planned, extra), *self.folder.warnings]
        mended = [*(f"{each.problem}." for each in lacks), *[NO_DATA] * (keys.TRAIN_FILES in self._values)]
        self.warnings = [each for each in warnings if each not in mended]

    @property
    def command(self) -> list[str]:
        supplied = self.folder.supplied | self._length
        options = [word for word in self._export.overrides if not key_of(word)]
        overrides = with_supplied(self._planned, self._extra, supplied)
        return [self._python, *self._export.program, *options, *overrides]

    def check_python(self) -> None:
        if not shutil.which(self._python):
            raise InputError(f"{self._python} is not a program; name the Python that has verl", "--python")
        try:
            ending = follow([self._python, "-c", f"import verl, {MODULE}"], self._variables(), _ignore)
        except OSError as error:
            raise InputError(f"{self._python} cannot be run ({error.strerror})", "--python") from None
        if ending.code:
            remedy = f"name a Python that has verl {VERSION}, and `pip install --no-deps` HetRL there"
            raise InputError(
                f"{self._python} cannot load pinned verl ({ending.reason}); {remedy}", "--python"
            )

    def await_claims(self, queued: Queued = None) -> dict[PoolName, list[Claim]]:
        """Wait for each pool's nodes, in rank order. Raise `RunError` naming those that lack resources."""
        check_listening(self._address)

        def on_line(line: str) -> None:
            if queued and line.startswith(verl_main.WAITING):
                queued(line.removeprefix(verl_main.WAITING))

        command = [self._python, "-m", verl_main.__name__, *[verl_main.QUEUE] * bool(queued)]
        ending = follow(command, self._variables(), on_line)
        line = next((line for line in ending.tail if line.startswith(verl_main.ANSWER)), None)
        if not line:
            raise RunError(f"the cluster could not be checked ({ending.reason})")
        answer = json.loads(line.removeprefix(verl_main.ANSWER))
        if "problem" in answer:
            raise RunError(answer["problem"])
        return {
            pool: [Claim(node, LiveNode(*answer["nodes"][node]), gpus) for node, gpus in groups]
            for pool, groups in self._export.placement.items()
        }

    def train(self, tell: Callable[[str], None]) -> None:
        """Run verl in the opened folder, from its last checkpoint."""
        folder = self.folder
        folder.manifest.save_plan(self._plan)
        with folder.training() as log:

            def on_line(line: str) -> None:
                log(line)
                tell(line)

            if not (ending := follow(self.command, self._variables(), on_line, self._start)).code:
                return
            where = f"Its log is {folder.log}."
            if ending.reason.startswith(_REFUSAL):
                raise InputError(f"{ending.reason.removeprefix(_REFUSAL)}\nverl has stopped. {where}")
            raise RunError(f"verl failed: {ending.reason}\n{where}")

    def save_model(self) -> None:
        """Export the last checkpoint as a Hugging Face model. The checkpoint is left as it is."""
        step = self.folder.steps_saved
        actor = self.folder.checkpoint(step) / "actor"
        places = (actor / "huggingface", actor / "model" / "huggingface")  # FSDP's and Megatron's
        whole = next((place for place in places if any((place / name).exists() for name in _WEIGHTS)), None)
        with self.folder.manifest.new_model(step) as temporary:
            if whole:
                shutil.copytree(whole, temporary, dirs_exist_ok=True)
            elif (ending := follow(self._merger(actor, temporary), self._variables(), _ignore)).code:
                problem = f"verl has trained, but could not merge {actor} into a model ({ending.reason})"
                raise RunError(f"{problem}\nThe same command tries that again.")

    def _merger(self, actor: Path, target: Path) -> list[str]:
        megatron = is_megatron(self._settings)
        command = [
            self._python,
            "-m",
            "verl.model_merger",
            "merge",
            "--backend",
            "megatron" if megatron else "fsdp",
        ]
        command += ["--local_dir", str(actor), "--target_dir", str(target)]
        command += ["--tie-word-embedding"] * (megatron and self._plan.workload.models["rollout"].tied)
        return command + ["--trust-remote-code"] * bool(self._values.get(f"{keys.MODEL}.trust_remote_code"))

    def _variables(self) -> dict[str, str]:
        ours = {"RAY_ADDRESS": self._address, WAIT_VARIABLE: str(self._wait), "HYDRA_FULL_ERROR": "1"}
        return merged(os.environ, self._export.env) | ours


def _ignore(_: str) -> None:
    pass


def _experiment(overrides: Sequence[str]) -> dict[str, object]:
    """The settings that define a launch's experiment, without its layout, length, logging and saving."""
    settings = Settings.of(overrides).final_values.items()
    return {key: value for key, value in settings if not (is_listed(key) or key.startswith(_NOT_EXPERIMENT))}


def _settings(planned: Sequence[str], extra: Sequence[str]) -> Settings:
    """Parse all the overrides, except an export's timestamped folder, which the run's folder replaces."""
    extended(planned, extra)  # which refuses what cannot be used
    if RUN_ID_VARIABLE in str(Settings.of(planned).final_values.get(keys.SAVE_FOLDER)):
        planned = [each for each in planned if each.partition("=")[0] not in (keys.SAVE_FOLDER, keys.RESUME)]
    return Settings.of([*planned, *extra])


def _check_saves_weights(values: Mapping[str, object]) -> None:
    contents = values.get(keys.SAVE_CONTENTS)
    if isinstance(contents, list) and "model" not in contents and "hf_model" not in contents:
        raise InputError("has no weights, so the run would save no model; add model", keys.SAVE_CONTENTS)
