"""What a workload asks beyond plain RL, in verl's keys, and what verl still needs from its owner for that."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.role_overrides import Overrides
from hetrl.backends.verl.software import WITH_FSDP
from hetrl.spec.foreign import needs
from hetrl.spec.workload import Workload

_TOOL_KEYS = (
    f"{keys.TURNS}.function_tool_path",
    f"{keys.TURNS}.tool_config_path",
    f"{keys.ROLLOUT}.agent.agent_loop_config_path",
)


class Missing(NamedTuple):
    """Without one of these overrides, verl would run another job than the workload's."""

    overrides: tuple[str, ...]
    problem: str


def job_overrides(workload: Workload) -> Overrides:
    settings, asked = _lora(workload), needs(workload)
    if workload.old_logprobs == "recompute" and (workload.staleness or "rollout_precision" in asked):
        # The loss compares with the recomputed policy, so each token is weighted for the one that wrote it.
        settings[keys.IMPORTANCE] = "token"
    if "epochs_per_step" in asked:
        settings[keys.PASSES] = workload.epochs_per_step  # the critic's follows
    if "rollout_precision" in asked:
        settings[keys.QUANTISATION] = "fp8"
    if "oversampling" in asked:
        settings[f"{keys.FILTER}.enable"] = True
        settings[f"{keys.FILTER}.max_inflight_gen_batches"] = math.ceil(workload.oversampling or 1)
    if "turns" in asked:
        settings |= {f"{keys.TURNS}.enable": True, keys.AGENT_LOOP: "tool_agent"}
        settings[f"{keys.TURNS}.max_assistant_turns"] = workload.turns.max if workload.turns else 1
    if workload.reward_tokens:
        settings[keys.VERDICT_LENGTH] = workload.reward_tokens.max
        settings[f"{keys.REWARD}.rollout.enforce_eager"] = False
    return settings


def _lora(workload: Workload) -> Overrides:
    """Alpha is the rank, so that the adapters have a scale of 1 under either engine."""
    if not workload.lora:
        return {}
    rank = keys.lora_rank(keys.MODEL, megatron := workload.engine == "verl-megatron")
    settings: Overrides = dict.fromkeys((rank, rank.replace("rank", "alpha")), workload.lora.rank)
    if WITH_FSDP.merges_adapters(workload):
        settings[keys.MERGE] = True
    else:  # the engines load the frozen weights themselves, and no GPU has to gather them all
        settings |= {f"{keys.ROLLOUT}.load_format": "safetensors", f"{keys.ROLLOUT}.layered_summon": True}
    if not megatron:  # FSDP's hf_model would have PEFT's names for the weights, which nothing loads
        settings[keys.SAVE_CONTENTS] = ["model", "optimizer", "extra"]
    return settings


def missing(workload: Workload) -> Iterator[Missing]:
    training = workload.training or {}
    if "turns" in needs(workload):
        lack = (
            "verl cannot call training.environment"
            if training.get("environment")
            else "`turns` names no tools"
        )
        remedy = f"add {_TOOL_KEYS[0]} or tool_config_path, and chat prompts; or an agent loop of your own"
        yield Missing(
            _TOOL_KEYS, f"{lack}, so each response would have one turn; {remedy}, in {_TOOL_KEYS[2]}"
        )
    if workload.reward_tokens and not training.get("reward_function"):
        yield Missing(
            (f"{keys.REWARD_FUNCTION}.path",),
            "reward_tokens needs a function that prompts the judge and reads its verdict; add a "
            f"training.reward_function that takes reward_router_address, or {keys.REWARD_FUNCTION}.path",
        )


def job_warnings(launch: Launch) -> Iterator[str]:
    workload, asked = launch.workload, needs(launch.workload)
    yield from (f"{each.problem}." for each in missing(workload))
    if launch.reward and (workload.training or {}).get("reward_function"):
        yield "verl leaves it to training.reward_function to ask the reward model, at reward_router_address."
    if "oversampling" in asked:
        yield (
            f"With {keys.FILTER}, verl replaces each prompt whose rewards are all equal. The data decides "
            f"how many that is, and the plan is for an oversampling of {workload.oversampling:g}."
        )
    if "image_tokens" in asked:
        yield "verl takes images only from data in its own form, in the column that data.image_key names."
