"""The RL job to plan: its algorithm, its models and the size of one step."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.engines import DEFAULT_ENGINE, Engine
from hetrl.spec.fields import (
    FORMAT_VERSION,
    Flag,
    Table,
    Version,
    number,
    one_of,
    read_name,
    read_whole,
    tidy,
    whole,
)
from hetrl.spec.limits import MAX_GPUS, MAX_PROMPTS, MAX_RESPONSES, MAX_SEQUENCES, MAX_TOKENS, SPEC_SIZE
from hetrl.spec.model import Model
from hetrl.spec.model_source import load_model, resolve_model
from hetrl.spec.tree import json_tree
from hetrl.spec.wording import show

Task = Literal[
    "rollout", "reward", "reference", "actor_logprob", "critic_value", "actor_train", "critic_train"
]
Algorithm = Literal["ppo", "grpo"]
Mode = Literal["sync", "async"]
Precision = Literal["bf16", "fp16", "fp32"]
OldLogprobs = Literal["recompute", "rollout"]
ModelSource = str | dict[str, Any]

TASKS: tuple[Task, ...] = get_args(Task)
TRAINING_TASKS: tuple[Task, ...] = ("actor_train", "critic_train")
Kind = Literal["rollout", "forward", "train"]
KINDS: dict[Task, Kind] = {
    task: "rollout" if task == "rollout" else "train" if task in TRAINING_TASKS else "forward"
    for task in TASKS
}

# The tasks whose output each one reads, where the workload has them.
NEEDS: dict[Task, tuple[Task, ...]] = {
    "rollout": (),
    "reward": ("rollout",),
    "reference": ("rollout",),
    "actor_logprob": ("rollout",),
    "critic_value": ("rollout",),
    "actor_train": ("rollout", "reward", "reference", "actor_logprob", "critic_value"),
    "critic_train": ("rollout", "reward", "critic_value"),
}

_NO_MODEL = {"reference": "none", "reward": "function"}  # the word that a role takes in place of a model


class Lengths(Spec):
    """The tokens in one prompt, or in one response."""

    mean: Annotated[float, number(1, MAX_TOKENS)] = Field(examples=[1000])
    max: Annotated[int, whole(1, MAX_TOKENS)] = Field(examples=[4096])

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.mean > self.max:
            raise InputError(
                f"{self.mean:.10g} is more than the max of {self.max}; are they swapped?", "mean"
            )
        return self


def _read_lengths(value: object) -> object:
    if isinstance(value, Mapping | Lengths):
        return value
    if isinstance(value, list | tuple):
        raise InputError(f"expected a number, or keys as in {{mean: 1000, max: 4096}}, not {show(value)}")
    tokens = read_whole(value, 1, MAX_TOKENS)
    return {"mean": tokens, "max": tokens}


def _read_training(value: object) -> object:
    if not isinstance(value, Mapping):
        raise InputError(f"expected keys with values, as in {{learning_rate: 1e-6}}, not {show(value)}")
    return json_tree(value, SPEC_SIZE.values, depth=2)  # as deep as it will lie in a plan


def _read_names(value: object) -> tuple[str, ...]:
    return tuple(map(read_name, value if isinstance(value, list | tuple) else [value]))


_Names = Annotated[tuple[str, ...], BeforeValidator(_read_names)]


class TaskConstraint(Spec):
    """Where a task may run. A name is a node, a node entry with a `count`, a GPU type or a region."""

    only: _Names | None = None
    never: _Names | None = None


class Constraints(Spec):
    """What every solver's plan must keep to."""

    tasks: Table[Annotated[Task, one_of(Task)], TaskConstraint] = Field(default_factory=dict)
    max_pipeline_stages: Annotated[int, whole(1, MAX_GPUS)] | None = None
    replicas_cross_regions: Flag = True
    memory_margin: Annotated[float, number(0, 0.9)] | None = None  # the share of each GPU that stays free


class Workload(Spec):
    """The learning problem, which the planner never changes.

    Models are held in a form that needs no file and no network. Validation looks for files and on the hub
    only if its context has a `folder`.
    """

    format_version: Version = FORMAT_VERSION
    algorithm: Annotated[Algorithm, one_of(Algorithm)] = Field(examples=["grpo"])
    mode: Annotated[Mode, one_of(Mode)] = "sync"
    engine: Annotated[Engine, one_of(Engine)] = DEFAULT_ENGINE
    actor: ModelSource = Field(examples=["Qwen/Qwen3-8B"])
    reference: ModelSource | None = None  # None is the actor's model, and "none" is no reference
    critic: ModelSource | None = None  # None is the actor's model
    reward: ModelSource = "function"
    prompts_per_step: Annotated[int, whole(1, MAX_PROMPTS)] = Field(examples=[1024])
    responses_per_prompt: Annotated[int, whole(1, MAX_RESPONSES)] = Field(examples=[8])
    updates_per_step: Annotated[int, whole(1, MAX_SEQUENCES)] = 1
    prompt_tokens: Annotated[Lengths, BeforeValidator(_read_lengths)] = Field(examples=[1024])
    response_tokens: Annotated[Lengths, BeforeValidator(_read_lengths)] = Field(examples=[4096])
    precision: Annotated[Precision, one_of(Precision)] = "bf16"
    old_logprobs: Annotated[OldLogprobs, one_of(OldLogprobs)] = "recompute"
    constraints: Constraints | None = None
    training: Annotated[dict[str, Any], BeforeValidator(_read_training)] | None = None

    @property
    def sequences(self) -> int:
        """The responses in one step."""
        return self.prompts_per_step * self.responses_per_prompt

    @property
    def prompt(self) -> Lengths:
        return self.prompt_tokens

    @property
    def response(self) -> Lengths:
        return self.response_tokens

    @cached_property
    def models(self) -> dict[Task, Model]:
        """The model of each task that this workload has."""
        sources: dict[Task, ModelSource] = {"rollout": self.actor, "actor_train": self.actor}
        if self.reward != "function":
            sources["reward"] = self.reward
        if self.reference != "none":
            sources["reference"] = self.reference or self.actor
        if self.old_logprobs == "recompute":
            sources["actor_logprob"] = self.actor
        if self.algorithm == "ppo":
            sources["critic_value"] = sources["critic_train"] = self.critic or self.actor
        return {task: load_model(sources[task]) for task in TASKS if task in sources}

    @classmethod
    def _prepare(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "reference" in data and data["reference"] is None:
            data = data | {"reference": "none"}
        return super()._prepare(data)

    @field_validator("actor", "reference", "critic", "reward", mode="before")
    @classmethod
    def _resolve(cls, value: object, info: ValidationInfo) -> ModelSource:
        role = str(info.field_name)
        if role == "critic" and info.data.get("algorithm") == "grpo":
            raise InputError(f"is {show(value)}, but GRPO has no critic; remove it, or use `algorithm: ppo`")
        if isinstance(value, str) and tidy(value).lower() == _NO_MODEL.get(role):
            return _NO_MODEL[role]
        if not isinstance(value, str | Mapping) or (
            isinstance(value, str) and tidy(value).lower() in ("", "none")
        ):
            word = f", or `{_NO_MODEL[role]}`" if role in _NO_MODEL else ""
            raise InputError(f"expected a model, not {show(value)}; give its name, path or config keys{word}")
        source = tidy(value) if isinstance(value, str) else json_tree(value, SPEC_SIZE.values)
        return resolve_model(source, folder=(info.context or {}).get("folder"))

    @model_validator(mode="after")
    def _check_updates(self) -> Self:
        if self.updates_per_step > self.sequences:
            problem = (
                f"{self.updates_per_step} is more than the {self.sequences} sequences of a step; lower it"
            )
            raise InputError(problem, "updates_per_step")
        return self

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out what is unset, since `reference: null` would be read back as no reference."""
        return {key: value for key, value in dump(self).items() if value is not None}
