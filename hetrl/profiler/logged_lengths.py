"""A plan at the lengths that its run had, so that no factor stands in for a difference in lengths."""

import math
from collections.abc import Mapping

from hetrl.profiler.verl_line import TOKENS
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import Lengths, Task, Workload

_TOLERANCE = 0.02


def logged_workload(workload: Workload, sizes: Mapping[str, float]) -> Workload:
    prompt = _lengths(workload.prompt, sizes.get("prompt_length/mean"), sizes.get("prompt_length/max"))
    response = _lengths(
        workload.response, sizes.get("response_length/mean"), sizes.get("response_length/max")
    )
    return workload.model_copy(update={"prompt_tokens": prompt, "response_tokens": response})


def resized(tasks: Mapping[Task, TaskPlan], planned: Workload, logged: Workload) -> dict[Task, TaskPlan]:
    """A replica that states its tokens keeps its share of them."""
    ratio = _tokens(logged) / _tokens(planned)

    def resize(task: TaskPlan) -> TaskPlan:
        replicas = (r.model_copy(update={"tokens": r.tokens and r.tokens * ratio}) for r in task.replicas)
        return task.model_copy(update={"replicas": tuple(replicas)})

    return {name: resize(task) for name, task in tasks.items()}


def length_notes(planned: Workload, logged: Workload, sizes: Mapping[str, float]) -> list[str]:
    if "response_length/mean" not in sizes:
        return ["The log has no mean response length, so the workload's is assumed."]
    parts = {
        "prompt_tokens": (planned.prompt, logged.prompt),
        "response_tokens": (planned.response, logged.response),
    }
    return [
        f"Predicted at the log's {field}, {_show(found)}, not the workload's {_show(given)}."
        for field, (given, found) in parts.items()
        if _differ(given.mean, found.mean) or _differ(given.max, found.max)
    ]


def batch_warnings(logged: Workload, sizes: Mapping[str, float]) -> list[str]:
    if not sizes.keys() >= {TOKENS, "prompt_length/mean", "response_length/mean"}:
        return []
    sequences = sizes[TOKENS] / _tokens(logged)
    if not _differ(sequences, logged.sequences):
        return []
    return [
        f"the log's tokens come to about {sequences:,.0f} sequences a step, but the plan has "
        f"{logged.sequences:,}, and the corrections absorb the difference; check prompts_per_step "
        "and responses_per_prompt"
    ]


def _lengths(given: Lengths, mean: float | None, longest: float | None) -> Lengths:
    if mean is None:
        return given
    return Lengths(mean=mean, max=max(round(longest or given.max), math.ceil(mean)))


def _tokens(workload: Workload) -> float:
    return workload.prompt.mean + workload.response.mean


def _differ(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=_TOLERANCE)


def _show(lengths: Lengths) -> str:
    return f"{{mean: {round(lengths.mean, 1):.12g}, max: {lengths.max}}}"
