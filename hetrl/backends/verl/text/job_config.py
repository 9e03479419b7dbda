"""What a launch does beyond plain RL: stale samples, adapters, filtering, tools, judges and images."""

import math
from typing import Any

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.hints import Hints, option
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import TrainerConfig
from hetrl.errors import InputError
from hetrl.spec.limits import MAX_TOKENS
from hetrl.spec.load import load_workload
from hetrl.spec.workload import Lengths, Workload
from hetrl.verl import VERSION

STALE_SHARE = "async_training.staleness_threshold"
GENERATED = "data.gen_batch_size"

_MOST_STALENESS = _MOST_EPOCHS = _MOST_OVERSAMPLING = 1024
_MOST_RANK = 4096
# Assumed, where a launch shows that it has the thing and no hint gives its size.
_MOST_TURNS = 8
_CALL_SECONDS = 1.0  # of a tool, or of a sandbox
_OVERSAMPLING = 1.5  # a quarter of the groups is dropped, and verl's sync trainer asks for two for each
_VERDICT_TOKENS = 512


def with_job(plain: Workload, settings: Settings, trainer_config: TrainerConfig, hints: Hints) -> Workload:
    job = _tools(settings, plain, hints)
    rank = read_rank(settings, keys.MODEL, plain.engine == "verl-megatron")
    counts = {
        "max_staleness": _staleness(settings, trainer_config, job.get("response_tokens", plain.response)),
        "epochs_per_step": settings.whole(keys.PASSES, 1, high=_MOST_EPOCHS),
        "oversampling": _oversampling(settings, trainer_config, hints),
    }
    job |= {name: count for name, count in counts.items() if count > 1}
    job |= {
        "lora": {"rank": rank} if rank else None,
        "rollout_precision": "fp8" if settings.text(keys.QUANTISATION) == "fp8" else None,
        "reward_tokens": _verdict(settings, plain, hints),
        "reward_seconds": _reward_seconds(settings, hints),
        "image_tokens": _image_tokens(settings, plain, hints),
    }
    job = {name: value for name, value in job.items() if value is not None}
    return load_workload(plain.model_dump() | job, allow_files=False) if job else plain


def read_rank(settings: Settings, model: str, megatron: bool) -> int:
    return max(0, settings.whole(keys.lora_rank(model, megatron), 0, low=-MAX_TOKENS, high=_MOST_RANK))


def _assumed(settings: Settings, name: str, figure: float, sentence: str, unknown: str) -> float:
    settings.notes.assumptions.append(f"{sentence}; give {option(name)} if not.")
    settings.notes.unmodelled.append(unknown)
    return figure


def oldest_allowed(settings: Settings) -> float:
    """In steps. The V1 trainer's threshold counts the version that is being trained too."""
    if keys.MOST_VERSIONS in settings.given and settings.get(keys.MOST_VERSIONS) is None:
        return math.inf
    return settings.whole(keys.MOST_VERSIONS, 8) - 1


def oldest_reached(settings: Settings, trainer_config: TrainerConfig, response: Lengths) -> float:
    """By the longest response. The mean one takes a step for each batch that is kept in flight."""
    ahead = settings.number(keys.warm_up(trainer_config.trainer), 1, 0, _MOST_STALENESS)
    return ahead * response.max / response.mean


def _staleness(settings: Settings, trainer_config: TrainerConfig, response: Lengths) -> int:
    if trainer_config.trainer == "fully_async":  # which may make so many batches more than it trains on
        return math.ceil(settings.number(STALE_SHARE, 0.1, 0, _MOST_STALENESS))
    if trainer_config.mode == "sync" or not trainer_config.v1:
        return 1
    allowed = oldest_allowed(settings)
    staleness = max(1, int(min(allowed, oldest_reached(settings, trainer_config, response), _MOST_STALENESS)))
    if staleness < allowed:
        settings.notes.assumptions.append(
            f"Staleness is taken as {staleness}: {keys.MOST_VERSIONS} allows more, which would need a higher "
            f"{keys.warm_up(trainer_config.trainer)} at these lengths."
        )
    return staleness


def _oversampling(settings: Settings, trainer_config: TrainerConfig, hints: Hints) -> float:
    """Of verl's own trainers only V1 filters. A recipe's may."""
    notes, enable, prompts = settings.notes, f"{keys.FILTER}.enable", trainer_config.prompts
    filters = settings.flag(enable)
    if filters and not (trainer_config.v1 or settings.unread_config):
        notes.warnings.append(f"verl {VERSION} ignores {enable} in its {trainer_config.trainer} trainer.")
        filters = False
    generated = settings.whole(GENERATED, prompts, low=0) or prompts
    refills = filters or settings.flag("trainer.v1.sampler.sync_refill_failed_groups")
    if trainer_config.trainer == "sync" and prompts % generated and not refills:
        problem = f"{GENERATED}={generated} does not divide {keys.BATCH}={prompts}"
        settings.require(f"{problem}; remove it, or for DAPO's filtering add {enable}=True", notes.refused)
    if (given := hints.figure("oversampling")) or not filters:
        return given or 1
    guess = min(generated / prompts, _MOST_OVERSAMPLING) if generated > prompts else _OVERSAMPLING
    sentence = f"Filtering generates {guess:.3g} responses for each that is trained on"
    return _assumed(settings, "oversampling", guess, sentence, "the share that is filtered out")


def _tools(settings: Settings, plain: Workload, hints: Hints) -> dict[str, Any]:
    """A data set can choose an agent loop too, so any hint about tools is taken at its word."""
    has_loop = settings.peek(keys.AGENT_LOOP) not in (None, "single_turn_agent")
    hinted = (hints.mean_turns, hints.tool_seconds, hints.max_tool_seconds, hints.tool_tokens)
    if not (has_loop or settings.flag(f"{keys.TURNS}.enable") or any(each is not None for each in hinted)):
        return {}
    mean, most = _turns(settings, hints)
    job: dict[str, Any] = {"turns": {"mean": mean, "max": most}}
    slowest = hints.figure("max_tool_seconds")
    if (seconds := hints.figure("tool_seconds", slowest, "--max-tool-seconds ")) is None:
        seconds = _CALL_SECONDS if slowest is None else min(_CALL_SECONDS, slowest)
        _assumed(settings, "tool_seconds", seconds, f"A tool call takes {seconds:g} s", "the tools' time")
    job["tool_seconds"] = {"mean": seconds, "max": slowest or seconds}
    if (tokens := hints.figure("tool_tokens")) is None:
        sentence = "The model writes all of a response, and tools none of it"
        _assumed(settings, "tool_tokens", 0, sentence, "the tools' tokens")
    if not tokens:
        return job
    if (
        not hints.mean_response
    ):  # all fill the cap, so the longest has the mean turns' tokens, and the most's waits
        job["tool_seconds"]["max"] += (most - math.ceil(mean)) * seconds
        most = math.ceil(mean)
    return job | _beside_tools(plain.response, hints, mean, most, tokens)


def _turns(settings: Settings, hints: Hints) -> tuple[float, int]:
    """The mean and the most. The model answers once more than its tools do."""
    own, tools = (settings.whole(f"{keys.TURNS}.max_{who}_turns", 0, low=0) for who in ("assistant", "user"))
    cap = min(filter(None, (own, tools and tools + 1)), default=None)
    if mean := hints.figure("mean_turns", cap, "the launch's most turns, "):
        return mean, cap or min(MAX_TOKENS, math.ceil(2 * mean - 1))
    mean = (1 + (most := cap or _MOST_TURNS)) / 2
    sentence = f"Responses have {mean:g} turns in the mean, and at most {most}"
    return _assumed(settings, "mean_turns", mean, sentence, "the number of turns"), most


def _beside_tools(response: Lengths, hints: Hints, mean: float, most: int, tokens: float) -> dict[str, Any]:
    """verl's cap on a response counts what tools return, and so may end it before its last turn."""
    cap, given = response.max, hints.figure("mean_response")
    most = max(math.ceil(mean), min(most, 1 + int((cap - (given or cap / 2)) // tokens)))
    if (written := cap - math.ceil((most - 1) * tokens)) < (given or 1):
        beside = f"a mean response of {given:g}" if given else "the model's own"
        problem = f"{most - 1} calls of {tokens:g} tokens leave no room for {beside}"
        remedy = "lower it, --mean-turns or --mean-response, which counts only what the model writes"
        raise InputError(f"{problem} in data.max_response_length={cap}; {remedy}", option("tool_tokens"))
    own = Lengths(mean=given or written, max=written)
    return {"turns": {"mean": mean, "max": most}, "tool_tokens": tokens, "response_tokens": own}


def _verdict(settings: Settings, plain: Workload, hints: Hints) -> dict[str, float] | None:
    """verl hands a reward model to any reward function, and leaves it to that to ask for a verdict."""
    if plain.reward == "function":
        if hints.reward_tokens is not None:
            problem = f"is for a judge, and the launch does not set {keys.REWARD}.enable=True; leave it out"
            raise InputError(problem, option("reward_tokens"))
        return None
    cap, function = settings.optional(keys.VERDICT_LENGTH), settings.peek(f"{keys.REWARD_FUNCTION}.path")
    if mean := hints.figure("reward_tokens", cap, f"{keys.VERDICT_LENGTH}="):
        return {"mean": mean, "max": cap or math.ceil(mean)}
    if not function or (function == keys.REWARD_ADAPTER and not cap):  # an export gives a judge its cap
        return None
    most = cap or _VERDICT_TOKENS
    sentence = f"The reward function has the reward model write {most} tokens for each response"
    return {"mean": _assumed(settings, "reward_tokens", most, sentence, "the judge's tokens"), "max": most}


def _reward_seconds(settings: Settings, hints: Hints) -> float | None:
    if hints.reward_seconds is None and settings.peek("reward.sandbox_fusion.url"):
        # Each worker has many calls open, where the costs have it make one at a time.
        share = _CALL_SECONDS / settings.whole("reward.sandbox_fusion.max_concurrent", 64)
        sentence = f"A reward worker takes {share:.2g} s for each response, with calls of 1 s to its sandbox"
        return _assumed(settings, "reward_seconds", share, sentence, "the sandbox's time")
    return hints.figure("reward_seconds")


def _image_tokens(settings: Settings, plain: Workload, hints: Hints) -> float | None:
    actor, given = (
        plain.models["rollout"],
        hints.figure("image_tokens", plain.prompt.mean, "the mean prompt of "),
    )
    if given and not actor.encoder:
        raise InputError(f"{actor.name} has no vision encoder; leave it out", option("image_tokens"))
    if given is None and actor.encoder and settings.peek("data.image_key"):
        sentence = "Images are half of each prompt's tokens"
        return _assumed(settings, "image_tokens", plain.prompt.mean / 2, sentence, "the images' size")
    return given
