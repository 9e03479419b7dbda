"""Checks for the packages of `hetrl[run]`, which planning does not need."""

from importlib.metadata import distributions
from importlib.util import find_spec

from hetrl.errors import InputError


def require_extra(purpose: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        remedy = "install hetrl[run] on every node: in a clone, pip install '.[run]'"
        raise InputError(f"{purpose} takes {', '.join(missing)}; {remedy}")


def has_cpu_vllm() -> bool:
    """Whether this is a build of vLLM for CPUs, which can then generate as it would on the plan's GPUs."""
    return any(found.version.endswith("+cpu") for found in distributions(name="vllm"))
