"""The RL job to plan: its algorithm, its models and the size of one step."""

import math
from collections.abc import Callable, Mapping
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
    read_number,
    read_whole,
    tidy,
    whole,
)
from hetrl.spec.limits import MAX_GPUS, MAX_PROMPTS, MAX_RESPONSES, MAX_SEQUENCES, MAX_TOKENS, SPEC_SIZE
from hetrl.spec.model import Model
from hetrl.spec.model_source import load_model, resolve_model
from hetrl.spec.tree import json_tree
from hetrl.spec.wording import either, show

Task = Literal[
    "rollout", "reward", "reference", "actor_logprob", "critic_value", "actor_train", "critic_train"
]
Algorithm = Literal["ppo", "grpo"]
Mode = Literal["sync", "async"]
Precision = Literal["bf16", "fp16", "fp32"]
RolloutPrecision = Literal[Precision, "fp8"]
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


_MOST_SECONDS = 1e6


class _Spread(Spec):
    mean: float
    max: float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.mean > self.max:
            raise InputError(
                f"{self.mean:.10g} is more than the max of {self.max}; are they swapped?", "mean"
            )
        return self


class Lengths(_Spread):
    """The tokens in one prompt or in one response, or a response's turns."""

    mean: Annotated[float, number(1, MAX_TOKENS)] = Field(examples=[1000])
    max: Annotated[int, whole(1, MAX_TOKENS)] = Field(examples=[4096])


class Seconds(_Spread):
    mean: Annotated[float, number(0, _MOST_SECONDS)] = Field(examples=[2])
    max: Annotated[float, number(0, _MOST_SECONDS)] = Field(examples=[30])


def _spread(read: Callable[[object], float], example: str) -> BeforeValidator:
    """One number is both the mean and the max."""

    def read_spread(value: object) -> object:
        if isinstance(value, list | tuple):
            raise InputError(f"expected a number, or keys as in {example}, not {show(value)}")
        return value if isinstance(value, Mapping | _Spread) else dict.fromkeys(("mean", "max"), read(value))

    return BeforeValidator(read_spread)


_Lengths = Annotated[
    Lengths, _spread(lambda value: read_whole(value, 1, MAX_TOKENS), "{mean: 1000, max: 4096}")
]
_Turns = Annotated[Lengths, _spread(lambda value: read_whole(value, 1, MAX_TOKENS), "{mean: 6, max: 16}")]
_Seconds = Annotated[
    Seconds, _spread(lambda value: read_number(value, 0, _MOST_SECONDS), "{mean: 2, max: 30}")
]


class Lora(Spec):
    """Adapters on every matrix of the actor's layers, whose own weights stay frozen."""

    rank: Annotated[int, whole(1, 4096)] = Field(examples=[32])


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
    prompt_tokens: _Lengths = Field(examples=[1024])
    response_tokens: _Lengths = Field(examples=[4096])
    precision: Annotated[Precision, one_of(Precision)] = "bf16"
    old_logprobs: Annotated[OldLogprobs, one_of(OldLogprobs)] = "recompute"
    max_staleness: Annotated[int, whole(1, 1024)] | None = None
    epochs_per_step: Annotated[int, whole(1, 1024)] | None = None
    lora: Lora | None = None
    rollout_precision: Annotated[RolloutPrecision, one_of(RolloutPrecision)] | None = None
    oversampling: Annotated[float, number(1, 1024)] | None = None
    turns: _Turns | None = None
    tool_seconds: _Seconds | None = None
    tool_tokens: Annotated[float, number(0, MAX_TOKENS)] | None = None
    image_tokens: Annotated[float, number(0, MAX_TOKENS)] | None = None
    reward_seconds: Annotated[float, number(0, _MOST_SECONDS)] | None = None
    reward_tokens: _Lengths | None = None
    unmodelled: _Names | None = None  # what else the job does; each widens the likely error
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
    def completion(self) -> Lengths:
        """All that follows a prompt: the response, and what tools put between its turns."""
        if not (self.turns and self.tool_tokens):
            return self.response
        mean, most = ((turns - 1) * self.tool_tokens for turns in (self.turns.mean, self.turns.max))
        return Lengths.model_construct(
            mean=self.response.mean + mean, max=self.response.max + math.ceil(most)
        )

    @property
    def mean_tokens(self) -> float:
        """Of a whole sequence."""
        return self.prompt.mean + self.completion.mean

    @property
    def longest_tokens(self) -> int:
        return self.prompt.max + self.completion.max

    @property
    def staleness(self) -> int:
        """How many steps old a sample's weights may be."""
        return (self.max_staleness or 1) * (self.mode == "async")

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

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.mode == "sync" and (self.max_staleness or 1) > 1:
            problem = f"is {self.max_staleness}, but no sample is stale in sync mode"
            raise InputError(f"{problem}; add `mode: async`, or remove it", "max_staleness")
        allowed = [self.precision] + ["fp8"] * (self.precision != "fp32")
        if self.rollout_precision not in (None, *allowed):
            problem = f"is {self.rollout_precision}, which cannot go with `precision: {self.precision}`"
            raise InputError(f"{problem}; use {either(allowed)}", "rollout_precision")
        if self.reward_tokens and self.reward == "function":
            raise InputError(
                "is what a judge writes, and there is none; name it as `reward`", "reward_tokens"
            )
        if self.completion.max > MAX_TOKENS:
            raise InputError(
                f"makes responses of over {MAX_TOKENS:,} tokens; lower it, or turns", "tool_tokens"
            )
        if (images := self.image_tokens or 0) > self.prompt.mean:
            problem = f"is {images:g}, but a prompt has {self.prompt.mean:g} tokens in all"
            raise InputError(f"{problem}; count its images in prompt_tokens too", "image_tokens")
        if images and not (actor := self.models["rollout"]).encoder:
            raise InputError(
                f"is {images:g}, but {actor.name} has no vision encoder; remove it", "image_tokens"
            )
        return self

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out what is unset, since `reference: null` would be read back as no reference."""
        return {key: value for key, value in dump(self).items() if value is not None}
