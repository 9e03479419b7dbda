"""What a workload or a plan asks that its engine cannot do. It can still be costed."""

from collections.abc import Iterator

from hetrl.spec.engines import FEATURES, Need
from hetrl.spec.plan import Plan
from hetrl.spec.wording import either
from hetrl.spec.workload import Workload


def needs(workload: Workload) -> dict[Need, str]:
    """The keys that ask for more than plain RL, each with what it asks for."""
    waits = workload.tool_seconds and workload.tool_seconds.max
    has_tools = waits or (workload.training or {}).get("environment")
    asked: dict[Need, tuple[object, str]] = {
        "max_staleness": (workload.staleness > 1, "staleness above 1"),
        "epochs_per_step": ((workload.epochs_per_step or 1) > 1, "several epochs"),
        "lora": (workload.lora, "LoRA"),
        "rollout_precision": (workload.rollout_precision == "fp8", "FP8 rollout"),
        "oversampling": ((workload.oversampling or 1) > 1, "oversampling"),
        "turns": (has_tools or (workload.turns and workload.turns.max > 1), "tools"),
        "image_tokens": (workload.image_tokens, "images"),
        "reward_tokens": (workload.reward_tokens, "a generative judge"),
    }
    return {key: words for key, (is_asked, words) in asked.items() if is_asked}


def foreign_needs(workload: Workload) -> Iterator[str]:
    engine, features = workload.engine, FEATURES[workload.engine]
    for model in dict.fromkeys(workload.models.values()):
        if (types := features.model_types) and model.model_type not in types:
            yield f"{model.name} is a {model.model_type}, and the {engine} engine runs {either(types)}"
    for key, words in needs(workload).items():
        if key not in features.follows:
            yield f"the {engine} engine cannot run {words}"


def foreign_choices(plan: Plan) -> Iterator[str]:
    """Of those that only a typed plan has."""
    for name, task in plan.tasks.items():
        if (task.expert_parallel or 1) > 1 and not FEATURES[plan.workload.engine].expert_parallel:
            yield f"{name} has expert_parallel, which the {plan.workload.engine} engine lacks"


def uneven_rollout_stages(plan: Plan) -> Iterator[str]:
    """vLLM has one TP size for a whole replica. Only CPUs can generate with several."""
    for index, replica in enumerate(plan.tasks["rollout"].replicas):
        if len(sizes := {len(stage.gpus) for stage in replica.stages}) > 1:
            widths = " and ".join(map(str, sorted(sizes)))
            yield f"rollout's replicas[{index}] has stages of {widths} GPUs, and vLLM needs them equal"
