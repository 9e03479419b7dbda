"""A run's models, tokenizers, prompts and reward, loaded and checked before any GPU is reserved.

No weights are read here. A step's prompts depend only on the data, the seed and the step's number.
"""

import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from hetrl.backends.torch.engine.batch import Prompt, answer_tokens
from hetrl.backends.torch.engine.model_definition import SCORE, ModelDefinition
from hetrl.backends.torch.engine.training_job import MODEL_OF, ModelName, TrainingSetup
from hetrl.backends.torch.engine.weight_loader import WeightFiles
from hetrl.errors import InputError
from hetrl.inputs.environment import FIELD as ENVIRONMENT
from hetrl.inputs.environment import TURN_COLUMNS
from hetrl.inputs.paths import find_path
from hetrl.inputs.prompts import common_columns, no_prompts, prompt_tokens
from hetrl.inputs.reward_function import FIELD, RewardFunction, find_reward_function, missing_reward
from hetrl.inputs.rows import read_rows
from hetrl.launcher import example_task
from hetrl.spec.model import Model
from hetrl.spec.model_source import load_model, model_location
from hetrl.spec.training import Training
from hetrl.spec.wording import within
from hetrl.spec.workload import ModelSource, Workload

_END, _UNKNOWN = "<end>", "<unknown>"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SHAPE = ("model_type", "layers", "hidden", "heads", "kv_heads", "vocab")


class Prompts:
    def __init__(
        self,
        rows: Iterable[tuple[str, dict[str, Any]]],
        source: str,
        tokenizer: PreTrainedTokenizerBase,
        workload: Workload,
        training: Training,
    ) -> None:
        """Tokenize the rows. Prompts over the plan's maximum length are dropped and counted."""
        self._each_step, self._training, most = workload.prompts_per_step, training, workload.prompt.max
        self.usable: list[Prompt] = []
        self.too_long, self._group = 0, workload.responses_per_prompt
        for place, row in rows:
            with within(place, source=source):
                tokens = prompt_tokens(row, training.prompt_key, tokenizer)
            if len(tokens) <= most:
                self.usable.append(Prompt(np.array(tokens, np.int32), row[training.prompt_key], row))
            else:
                self.too_long += 1
        if not self.usable:
            raise no_prompts(source, most, self.too_long)
        self._order = lru_cache(16)(self._epoch_order)

    @property
    def columns(self) -> list[str]:
        """The columns that every row has."""
        return common_columns([prompt.row for prompt in self.usable])

    def of_step(self, number: int) -> list[Prompt]:
        return list(map(self._at, range((number - 1) * self._each_step, number * self._each_step)))

    def of_sequence(self, number: int) -> Prompt:
        """A run's sequences count from 0, with those of one prompt together."""
        return self._at(number // self._group)

    def _at(self, position: int) -> Prompt:
        epoch, place = divmod(position, len(self.usable))
        return self.usable[self._order(epoch)[place]]

    def _epoch_order(self, epoch: int) -> list[int]:
        order = list(range(len(self.usable)))
        if self._training.shuffle:
            np.random.default_rng([self._training.seed, epoch]).shuffle(order)
        return order


def find_definition(source: ModelSource, scores: bool, revisions: Mapping[str, str]) -> ModelDefinition:
    """Load a model's config, and check it against the plan. An inline config means random weights."""
    planned, location = load_model(source), model_location(source)
    revision = None
    with _loading(location or planned.name):
        if location and not Path(location).is_absolute():  # so that every node, and every start, has the same
            revision = Path(
                hf_hub_download(location, "config.json", revision=revisions.get(location))
            ).parent.name
        if location:
            config = AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=False)
        else:
            config = _inline_config(source, planned)
    found = load_model(config.to_dict())
    for key in _SHAPE:
        if getattr(found, key) != getattr(planned, key):
            figures = f"{key} {getattr(found, key)}, but the plan is for {getattr(planned, key)}"
            raise InputError(f"{planned.name} has {figures}; plan again")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{planned.name} is quantised; name the model that it was made from")
    return ModelDefinition(config, location, scores, revision)


def check_files(definition: ModelDefinition, needs_head: bool) -> None:
    """Check the weight files of a local model, before any GPU is reserved."""
    if definition.location and Path(definition.location).is_absolute():
        files = WeightFiles(Path(definition.location))
        if needs_head and SCORE not in files.paths:
            raise InputError(
                f"{definition.location} has no {SCORE}; give a sequence classifier with one label"
            )


def find_tokenizer(definition: ModelDefinition) -> PreTrainedTokenizerBase | None:
    if not definition.location:
        return None
    folder = Path(definition.location)
    if folder.is_absolute() and not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return None
    with _loading(f"the tokenizer of {definition.location}"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            definition.location, revision=definition.revision, trust_remote_code=False
        )
    return tokenizer


def character_tokenizer(size: int) -> PreTrainedTokenizerBase:
    """A tokenizer for a model that has none: as much of ASCII as `size` tokens hold, digits first."""
    symbols = [_END, _UNKNOWN, *string.printable][:size]
    inner = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(symbols)}, _UNKNOWN))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=_END, unk_token=_UNKNOWN)


def generation_config(definition: ModelDefinition, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """The model's generation config, with every stop token in `eos_token_id`."""
    config = GenerationConfig()
    with suppress(OSError):  # most base models have none
        if definition.location:
            config = GenerationConfig.from_pretrained(
                definition.location, revision=definition.revision or "main"
            )
    given = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = sorted({*given, tokenizer.eos_token_id} - {None}) or None
    return config


def _inline_config(source: ModelSource, planned: Model) -> PreTrainedConfig:
    """Build a config from inline keys. The planner's values win where keys are missing or aliased."""
    assert not isinstance(source, str)
    read = {
        "model_type": planned.model_type,
        "num_hidden_layers": planned.layers,
        "hidden_size": planned.hidden,
        "num_attention_heads": planned.heads,
        "num_key_value_heads": planned.kv_heads,
        "head_dim": planned.head_dim,
        "vocab_size": planned.vocab,
        "tie_word_embeddings": planned.tied,
    }
    if not planned.experts:
        read["intermediate_size"] = round(planned.ffn_width)
    special = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    keys: dict[str, Any] = special | source | read
    config: PreTrainedConfig = AutoConfig.for_model(**keys)
    return config


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (
        Exception
    ) as error:  # transformers passes on the errors of the hub, of its parsers and of its checks
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{what} cannot be loaded ({reason})") from None


class TrainingInputs(NamedTuple):
    setup: TrainingSetup
    prompts: Prompts
    generation: GenerationConfig

    @property
    def revisions(self) -> dict[str, str]:
        definitions = self.setup.definitions.values()
        return {own.location: own.revision for own in definitions if own.location and own.revision}


def prepare_inputs(
    workload: Workload,
    training: Training,
    folders: Sequence[Path],
    tell: Callable[[str], None],
    revisions: Mapping[str, str] | None = None,
) -> TrainingInputs:
    """Load and check the training inputs. Relative paths are tried in each of `folders`.

    A hub model is taken at its commit in `revisions`, or else at its newest.
    """
    definitions = _definitions(workload, tell, revisions or {})
    actor = definitions["actor"]
    if not (tokenizer := find_tokenizer(actor)):
        if actor.location and training.data:
            raise InputError(f"{actor.location} has no tokenizer; save one there", "actor")
        tokenizer = character_tokenizer(actor.config.vocab_size)
    other_tokenizers = {
        model: _other_tokenizer(definition, actor, tokenizer, model)
        for model, definition in definitions.items()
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
    function, environment = (
        _reward_function(workload, training, folders),
        _environment(workload, training, folders),
    )
    for own in filter(None, (function, environment)):
        own.load().check([*prompts.columns, *(TURN_COLUMNS if environment else ())])
    if environment:
        _check_answers(tokenizer, prompts.usable)
    function, environment = (own and own.with_source() for own in (function, environment))

    generation = generation_config(actor, tokenizer)
    stops = frozenset(generation.eos_token_id or ())
    return TrainingInputs(
        TrainingSetup(
            training, definitions, tokenizer, stops, function, other_tokenizers.get("reward"), environment
        ),
        prompts,
        generation,
    )


def _definitions(
    workload: Workload, tell: Callable[[str], None], revisions: Mapping[str, str]
) -> dict[ModelName, ModelDefinition]:
    definitions = {}
    for model in dict.fromkeys(MODEL_OF[task] for task in workload.models):
        with within(model):
            source = getattr(workload, model) or workload.actor
            definitions[model] = own = find_definition(source, model in ("critic", "reward"), revisions)
            if workload.lora and not own.location and "initializer_range" not in source:
                # With the usual 0.02, a frozen head could hardly prefer one token to another.
                own.config.initializer_range = own.config.hidden_size**-0.5
            if workload.lora and model == "actor":
                definitions[model] = replace(own, lora_rank=workload.lora.rank)
            check_files(definitions[model], needs_head=model == "reward")
    if random := [model for model, definition in definitions.items() if not definition.location]:
        tell(f"Models that are given by their keys start from random weights: {', '.join(random)}.")
    return definitions


def _other_tokenizer(
    definition: ModelDefinition, actor: ModelDefinition, tokenizer: PreTrainedTokenizerBase, model: ModelName
) -> PreTrainedTokenizerBase | None:
    """The model's own tokenizer, if it cannot read the actor's tokens. Only a reward model may differ."""
    own = None if definition.location == actor.location else find_tokenizer(definition)
    agrees = not own or own.get_vocab().items() >= _ordinary(tokenizer)
    if agrees and definition.config.vocab_size >= actor.config.vocab_size:
        return None
    if model != "reward" or not own:
        raise InputError("it cannot read the actor's tokens; use a model with the same vocabulary", model)
    return own


def _ordinary(tokenizer: PreTrainedTokenizerBase) -> set[tuple[str, int]]:
    """The vocabulary without added tokens, in which a model and its fine-tune often differ."""
    return set(tokenizer.get_vocab().items()) - set(tokenizer.get_added_vocab().items())


def _environment(workload: Workload, training: Training, folders: Sequence[Path]) -> RewardFunction | None:
    if training.environment and not workload.turns:
        raise InputError(
            "missing; with an environment, add `turns: {mean: M, max: N}` and plan again", "turns"
        )
    if not training.environment and workload.turns and workload.turns.max > 1:
        raise InputError(
            "missing; add what answers each turn, as in `environment: tools.py:step`", ENVIRONMENT
        )
    return find_reward_function(training.environment, folders, ENVIRONMENT) if training.environment else None


def _check_answers(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]) -> None:
    chat = next((prompt for prompt in prompts if not isinstance(prompt.content, str)), prompts[0])
    try:
        answer_tokens(tokenizer, chat, chat.tokens, "")
    except (TemplateError, ValueError) as error:
        raise InputError(f"the model's chat template cannot add an answer ({error})", ENVIRONMENT) from None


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
