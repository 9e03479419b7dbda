"""All that a run learns from, found and checked before anything is reserved."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase

from hetrl.backends.torch.engine.job import MODEL_OF, Model, Problem
from hetrl.backends.torch.engine.origin import Origin
from hetrl.errors import InputError
from hetrl.inputs.paths import find_path
from hetrl.inputs.reward_function import FIELD, RewardFunction, find_reward_function, missing_reward
from hetrl.inputs.rows import read_rows
from hetrl.launcher import example_task
from hetrl.launcher.models import (
    character_tokenizer,
    check_files,
    find_origin,
    find_tokenizer,
    generation_config,
)
from hetrl.launcher.prompts import Prompts
from hetrl.spec.training import Training
from hetrl.spec.wording import within
from hetrl.spec.workload import Workload


class Lesson(NamedTuple):
    problem: Problem
    prompts: Prompts
    generation: GenerationConfig

    def save_beside(self, weights: Path, precision: str) -> None:
        """What else `from_pretrained` needs."""
        config = self.problem.origins["actor"].config
        dtype = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[precision]
        type(config).from_dict(config.to_dict() | {"dtype": dtype}).save_pretrained(weights)
        self.problem.tokenizer.save_pretrained(weights)
        self.generation.to_json_file(weights / "generation_config.json")


def prepare(
    workload: Workload, training: Training, folders: Sequence[Path], tell: Callable[[str], None]
) -> Lesson:
    """Relative paths are tried in each of `folders`."""
    origins = _origins(workload, tell)
    actor = origins["actor"]
    if not (tokenizer := find_tokenizer(actor)):
        if actor.location and training.data:
            raise InputError(f"{actor.location} has no tokenizer; save one there", "actor")
        tokenizer = character_tokenizer(actor.config.vocab_size)
    strangers = {
        model: _other_tokenizer(origin, actor, tokenizer, model) for model, origin in origins.items()
    }

    if training.data:
        path = find_path(training.data, folders)
        prompts = Prompts(read_rows(path), str(path), tokenizer, workload, training)
    else:
        tell("There is no training.data, so this run learns the built-in task: to repeat a digit.")
        rows = (("", row) for row in example_task.ROWS)
        prompts = Prompts(rows, "the built-in task", tokenizer, workload, training)
    if (highest := max(prompt.tokens.max() for prompt in prompts.usable)) >= actor.config.vocab_size:
        raise InputError(f"its tokenizer gives token {highest:,}, which it lacks; use its own", "actor")
    if prompts.too_long:
        tell(f"Prompts over {workload.prompt.max:,} tokens are left out: {prompts.too_long:,} of them.")
    if function := _reward_function(workload, training, folders):
        function.load().check(prompts.columns)

    generation = generation_config(actor, tokenizer)
    stops = frozenset(generation.eos_token_id or ())
    return Lesson(
        Problem(training, origins, tokenizer, stops, function, strangers.get("reward")), prompts, generation
    )


def _origins(workload: Workload, tell: Callable[[str], None]) -> dict[Model, Origin]:
    origins = {}
    for model in dict.fromkeys(MODEL_OF[task] for task in workload.models):
        with within(model):
            origins[model] = find_origin(
                getattr(workload, model) or workload.actor, model in ("critic", "reward")
            )
            check_files(origins[model], needs_head=model == "reward")
    if random := [model for model, origin in origins.items() if not origin.location]:
        tell(f"Models that are given by their keys start from random weights: {', '.join(random)}.")
    return origins


def _other_tokenizer(
    origin: Origin, actor: Origin, tokenizer: PreTrainedTokenizerBase, model: Model
) -> PreTrainedTokenizerBase | None:
    """Its own, if it cannot read the actor's tokens. Only a reward model may."""
    own = None if origin.location == actor.location else find_tokenizer(origin)
    agrees = not own or own.get_vocab().items() >= _ordinary(tokenizer)
    if agrees and origin.config.vocab_size >= actor.config.vocab_size:
        return None
    if model != "reward" or not own:
        raise InputError("it cannot read the actor's tokens; use a model with the same vocabulary", model)
    return own


def _ordinary(tokenizer: PreTrainedTokenizerBase) -> set[tuple[str, int]]:
    """A model and its tuning often differ in a few added tokens."""
    return set(tokenizer.get_vocab().items()) - set(tokenizer.get_added_vocab().items())


def _reward_function(
    workload: Workload, training: Training, folders: Sequence[Path]
) -> RewardFunction | None:
    given = training.reward_function
    if workload.reward != "function":
        if given:
            raise InputError("is given beside a reward model; remove one of them", FIELD)
        return None
    if given:
        return find_reward_function(given, folders)
    if training.data:
        raise missing_reward()
    return RewardFunction(example_task.__name__, "reward")
