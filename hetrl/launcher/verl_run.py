"""A plan as a run of verl. This process needs neither verl nor Ray: another Python has them."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TextIO

from hetrl.errors import InputError, RunError
from hetrl.launcher import verl_main
from hetrl.launcher.applying import Target
from hetrl.launcher.connection import check_listening
from hetrl.launcher.placement import Claim
from hetrl.launcher.verl_overrides import departures, extended
from hetrl.launcher.verl_process import follow
from hetrl.nodes.matching import LiveNode
from hetrl.spec.metrics import PLAN_FILE, RUN_FILE
from hetrl.spec.plan import Plan
from hetrl.verl import VERSION
from hetrl.verl.export import ENTRY, export
from hetrl.verl.hook import MODULE, WAIT_VARIABLE, merged
from hetrl.verl.placement import PoolName

LOG_FILE = "verl.log"


class VerlRun:
    def __init__(
        self, plan: Plan, target: Target, python: str, steps: int | None, further: Sequence[str]
    ) -> None:
        """It starts nothing. Raises `InputError` for a plan or an override that cannot be used."""
        self._export = export(plan)
        if not target.address:
            remedy = "start Ray from verl's environment on each node, and give --ray"
            raise InputError(f"cannot run verl, which needs the very GPUs of the plan; {remedy}", "--local")
        self._plan, self._python, self._address, self._wait = (
            plan,
            python,
            target.address,
            target.wait_seconds,
        )
        # verl also stops when its epochs run out, and an epoch has at least one step.
        length = [f"trainer.total_training_steps={steps}", f"trainer.total_epochs={steps}"] if steps else []
        overrides = extended([*self._export.overrides, *length], further)
        self.command = [python, "-m", ENTRY, *overrides]
        self.warnings = [*self._export.warnings, *departures(self._export.overrides, further)]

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

    def await_claims(self) -> dict[PoolName, list[Claim]]:
        """Each pool's, in the order of its ranks. Raises `RunError` with every node that is short."""
        check_listening(self._address)
        ending = follow([self._python, "-m", verl_main.__name__], self._variables(), _ignore)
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

    def train(self, folder: Path, tell: Callable[[str], None]) -> None:
        with _new_log(folder) as log:
            self._plan.save(folder / PLAN_FILE)

            def hear(line: str) -> None:
                log.write(f"{line}\n")
                tell(line)

            ending = follow(self.command, self._variables(), hear)
        if ending.code:
            raise RunError(f"verl failed: {ending.reason}\nIts log is {folder / LOG_FILE}.")

    def _variables(self) -> dict[str, str]:
        ours = {"RAY_ADDRESS": self._address, WAIT_VARIABLE: str(self._wait), "HYDRA_FULL_ERROR": "1"}
        return merged(os.environ, self._export.env) | ours


def _ignore(_: str) -> None:
    pass


@contextmanager
def _new_log(folder: Path) -> Iterator[TextIO]:
    """An earlier one is kept, as verl-1.log and so on."""
    path = folder / LOG_FILE
    if os.path.lexists(folder / RUN_FILE):
        raise InputError("holds a run of the torch engine; name another folder with -o", source=str(folder))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if path.exists():
            path.rename(next(old for n in count(1) if not (old := path.with_stem(f"verl-{n}")).exists()))
        log = path.open("x", buffering=1, encoding="utf-8")
    except OSError as error:
        problem = f"cannot be written ({error.strerror}); name another folder with -o"
        raise InputError(problem, source=str(folder)) from None
    try:
        with log:
            yield log
    except OSError as error:
        raise RunError(f"verl's run could not go on ({error}); its log is {path}") from None
