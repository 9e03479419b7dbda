"""Checks `-o` before a search starts, and saves and prints the plan at its end."""

import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hetrl.cli import console
from hetrl.errors import InputError, NoFitError
from hetrl.spec.wording import show

if TYPE_CHECKING:
    from hetrl.spec.plan import Plan


def check_destination(path: str, inputs: Iterable[str] = (), what: str = "plan") -> None:
    if path == "-":
        raise InputError(f"'-' is not a file; to print the {what}, use --json", "-o")
    try:
        _try_writing(path)
    except OSError as error:
        remedy = "name a file in a folder that exists and that you can write to"
        raise InputError(
            f"{path or show(path)} cannot be written ({error.strerror}); {remedy}", "-o"
        ) from None
    if Path(path).is_file() and any(_same_file(path, other) for other in inputs):
        raise InputError(f"{path} is an input, which the {what} would replace; name another file", "-o")


def is_standard_output(path: str) -> bool:
    try:
        return os.path.samestat(Path(path).stat(), os.fstat(1))
    except OSError:
        return False


def _same_file(path: str, other: str) -> bool:
    try:
        return Path(path).samefile(other)
    except (OSError, ValueError):  # an input that is missing gets its own error
        return False


def _try_writing(path: str) -> None:
    target = Path(path)
    if target.is_dir() or path.endswith(os.sep):
        raise OSError(errno.EISDIR, "it names a folder")
    if is_standard_output(path) or (target.exists() and not target.is_file()):
        return  # to open a pipe and close it would end its reader
    if target.exists():
        target.open("ab").close()
    tempfile.TemporaryFile(dir=Path(os.path.realpath(target)).parent).close()


def output_plan(plan: "Plan", output: str | None, as_json: bool) -> None:
    """Saves and prints the plan, even one that does not fit: its figures show what to change."""
    from rich.console import Group

    from hetrl.report.changes import changes_view
    from hetrl.report.terminal import PlanView

    if output is not None and is_standard_output(output):
        output, as_json = None, True
    if output is not None:
        plan.save(output)
    if as_json:
        console.print_json(plan.to_dict())
    else:
        console.print_view(PlanView(plan))
        if plan.launch:
            console.print_view(Group("", changes_view(plan)))
        if output is not None:
            console.tell(f"Saved the plan to {output}")

    assert plan.estimate is not None
    if plan.estimate.fits == "no":
        raise NoFitError("\n  ".join(["this plan does not fit in memory", *plan.estimate.warnings]))
    for warning in plan.estimate.warnings:
        console.tell(f"Warning: {warning}")
