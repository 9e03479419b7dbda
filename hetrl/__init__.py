"""HetRL plans reinforcement learning of language models on mixed GPUs and uneven networks."""

from importlib import import_module
from typing import TYPE_CHECKING

from hetrl.errors import HetRLError, InputError, NoFitError

if TYPE_CHECKING:
    from hetrl.comparer import compare
    from hetrl.explainer import explain
    from hetrl.planner import evaluate, plan
    from hetrl.spec.plan import Plan

__all__ = ["HetRLError", "InputError", "NoFitError", "Plan", "compare", "evaluate", "explain", "plan"]

_MODULES = {"compare": "hetrl.comparer", "explain": "hetrl.explainer"}


def __getattr__(name: str) -> object:
    """Load the planner on first use, so that `hetrl --help` and a refused spec do not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'hetrl' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "hetrl.planner")), name)
