"""Loads clusters, workloads, plans and comparisons. Whatever is wrong with one becomes one `InputError`."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.cluster import Cluster
from hetrl.spec.comparison import Comparison
from hetrl.spec.document import parse_document
from hetrl.spec.limits import PLAN_SIZE, SPEC_SIZE, Size
from hetrl.spec.plan import Plan
from hetrl.spec.training import Training
from hetrl.spec.tree import json_tree
from hetrl.spec.wording import field_path, relocated, show, unreadable, within
from hetrl.spec.workload import Workload

Source = str | PathLike[str] | Mapping[str, Any]

_S = TypeVar("_S", bound=Spec)
_DISTINCTIVE_KEYS: dict[type[Spec], set[str]] = {
    Cluster: {"nodes"},
    Workload: {"algorithm", "actor"},
    Plan: {"cluster", "tasks"},
    Comparison: {"results"},
}


def load_cluster(source: Source | Cluster) -> Cluster:
    """A cluster from a path or a mapping."""
    return _load(Cluster, source, SPEC_SIZE, allow_files=True)


def load_workload(source: Source | Workload, *, allow_files: bool = True) -> Workload:
    """A workload from a path or a mapping.

    Model paths start from the workload's folder, or for a mapping the current one. Without `allow_files`,
    nothing in the data can reach a file or the network.
    """
    return _load(Workload, source, SPEC_SIZE, allow_files=allow_files)


def load_plan(source: Source | Plan, *, allow_files: bool = True) -> Plan:
    """A plan from a path or a mapping, with `allow_files` as for `load_workload`."""
    return _load(Plan, source, PLAN_SIZE, allow_files=allow_files)


def load_comparison(source: Source | Comparison) -> Comparison:
    """What `hetrl compare --json` printed, from a path or a mapping."""
    return _load(Comparison, source, SPEC_SIZE, allow_files=True)


def load_training(workload: Workload) -> Training:
    with within("training"):
        return validated(Training, workload.training or {})


def load_spec(kind: type[_S], path: str | PathLike[str]) -> _S:
    """Load a spec of any other class from a file."""
    return _load(kind, path, SPEC_SIZE, allow_files=True)


def validated(kind: type[_S], data: object, folder: Path | None = None) -> _S:
    """Validate data as a spec. Model files are looked up only if `folder` is given."""
    try:
        return kind.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        raise _explain(error) from None


def source_name(source: object, kind: type[Spec]) -> str:
    """What an error calls the document."""
    return fspath(source) if isinstance(source, str | PathLike) else _noun(kind)


def _load(kind: type[_S], source: object, limit: Size, *, allow_files: bool) -> _S:
    if isinstance(source, kind):
        return source
    if isinstance(source, str | PathLike) and allow_files:
        name, folder = fspath(source), Path(source).parent
        data = parse_document(_read(name, kind, limit), name, limit=limit)
    else:
        name, folder = _noun(kind), Path()
        with within(source=name):
            data = json_tree(source, limit.values)
    with within(source=name):
        _check_kind(data, kind)
        return validated(kind, data, folder if allow_files else None)


def _read(path: str, kind: type[Spec], limit: Size) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(limit.bytes + 1)  # enough to tell that it is too large, even if it never ends
    except (OSError, ValueError) as error:
        raise unreadable(path, error, f"a {_noun(kind)} file, in YAML or JSON") from None


def _check_kind(data: object, kind: type[Spec]) -> None:
    distinctive = _DISTINCTIVE_KEYS.get(kind) or set(kind.model_fields) - {"format_version"}
    if not isinstance(data, dict):
        found = "is empty" if data is None else f"holds {show(data)}"
        raise InputError(f"{found}, but a {_noun(kind)} has keys such as `{min(distinctive)}:`")
    if distinctive.isdisjoint(data):
        for other, keys in _DISTINCTIVE_KEYS.items():
            if not keys.isdisjoint(data):
                remedy = (
                    "the cluster comes first, then the workload"
                    if {kind, other} == {Cluster, Workload}
                    else "give the right file"
                )
                raise InputError(f"this is a {_noun(other)}, not a {_noun(kind)}; {remedy}")


def _explain(failure: ValidationError) -> InputError:
    """Turn pydantic's first error into an `InputError`. Nearly all come from our own validators."""
    error = failure.errors(include_url=False)[0]
    path = [step for step in error["loc"] if step != "[key]"]
    if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        return relocated(cause, field_path(*path))
    return InputError(f"{show(error['input'])} is not valid here; correct or remove it", field_path(*path))


def _noun(kind: type[Spec]) -> str:
    return kind.__name__.lower()
