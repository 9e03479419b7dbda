"""What the `torch` engine cannot run. No solver picks such a choice, and a plan with such a model says so."""

from collections.abc import Iterator, Mapping

from hetrl.spec.plan import TaskPlan
from hetrl.spec.wording import either
from hetrl.spec.workload import Task, Workload

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "smollm3")


def foreign_models(workload: Workload) -> Iterator[str]:
    for model in dict.fromkeys(workload.models.values()):
        if model.model_type not in MODEL_TYPES:
            yield f"{model.name} is a {model.model_type}, and the torch engine runs {either(MODEL_TYPES)}"


def foreign_choices(tasks: Mapping[Task, TaskPlan]) -> Iterator[str]:
    for name, task in tasks.items():
        if (task.expert_parallel or 1) > 1:
            yield f"{name} has expert_parallel, which the torch engine lacks"
