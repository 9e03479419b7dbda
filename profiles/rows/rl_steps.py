"""A step of an RL framework."""

import math

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.parallel import split_evenly
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.cost.software import MEGATRON, Software
from hetrl.profiler.calibration import STEP, Timer
from hetrl.spec.plan import Plan
from hetrl.spec.workload import KINDS, Task, Workload
from rows.case import Case, completed
from rows.facts import Facts
from rows.frameworks import FRAMEWORKS, TRAINERS, Framework, named
from rows.generation import MEMORY_SHARE
from rows.layouts import Json, cluster, offline_workload, precision, replicas, task
from rows.table import Row, SkipError

_TIMERS: dict[str, Timer] = {
    "generate_s": ("rollout",),
    "weight_sync_s": ("weight_move",),
    "old_logprob_s": ("actor_logprob",),
    "reference_s": ("reference",),
    "logprob_plus_reference_s": ("actor_logprob", "reference"),
    "values_s": ("critic_value",),
    "update_critic_s": ("critic_train",),
    "update_actor_s": ("actor_train",),
}
# What is taken where a row does not say. The rows that do have prompts of 80 to 180 tokens, a longest
# response of up to six times the mean, and mostly this share of each GPU for generation.
_PROMPT_TOKENS = 150
_LONGEST_OVER_MEAN = 4
_MEMORY_SHARE = 0.6


def early_rl_case(row: Row, facts: Facts) -> Case:
    return rl_case(row, facts, early=True)


def rl_case(row: Row, facts: Facts, early: bool = False) -> Case:
    """An `early` row has the software of 2025, and if it is of DAPO, it is taken to filter its samples."""
    pipelined = row.count("train_tp", 1) * row.count("train_pp", 1) > 1
    framework = named(FRAMEWORKS, row["framework"])
    software = framework.software._replace(
        trainer=named(TRAINERS, row["train_engine"] or ("Megatron" if pipelined else "FSDP")),
        cuda_graphs=row.flag("gen_cuda_graphs") is not False,
        pads=row.flag("padding_removed") is False,
        early_rocm=early,
    )
    typed = _workload(row, facts, software) | precision(row)
    typed |= _schedule(row, framework, typed["response_tokens"])
    workload = offline_workload(typed)
    # The run did fit. Where it would not with the engine's defaults, it must have saved more memory.
    for lean in range(3):
        plan = _plan(row, facts, typed, software, lean)
        if evaluate_tasks(Evaluator(plan.cluster, workload, software), plan.tasks).fits != "no":
            break

    timers = _timers(row, workload)
    filters = row.flag("filters_samples") if row["filters_samples"] else early and row["algorithm"] == "DAPO"
    if row["step_s"] and not filters:
        return Case(row, software, [plan], STEP, row.needed("step_s"), timers | {STEP: row.needed("step_s")})
    if filters:  # it generated more than it trained on, by an unknown amount
        timers = {
            timer: seconds
            for timer, seconds in timers.items()
            if timer not in (("rollout",), ("weight_move",))
        }
    if not timers:
        raise SkipError("it times neither the step nor a phase that can be scored")
    return Case(row, software, [plan], sum(timers, ()), sum(timers.values()), timers)


def _plan(row: Row, facts: Facts, typed: Json, software: Software, lean: int) -> Plan:
    workload, count = offline_workload(typed), row.count("gpu_count")
    nodes, gpus = cluster(row, facts, [row["gpu_match"]] * count, row.count("gpus_per_node", 8))
    apart, layers = row.count("rollout_gpus", 0) % count, [workload.models["rollout"].layers]
    tasks: dict[Task, Json] = {
        name: _pass(row, name, workload, gpus[: count - apart], software, lean)
        for name in workload.models
        if name != "rollout"
    }
    rollout = replicas(gpus[-apart:], row.count("gen_tp", 1), layers, workload.sequences)
    tasks["rollout"] = task(rollout, offload=not apart, weight_sync="full")
    share = row.number("gen_memory_fraction") or (MEMORY_SHARE if apart else _MEMORY_SHARE)
    return completed({"cluster": nodes, "workload": typed, "tasks": tasks}, software, share)


def _schedule(row: Row, framework: Framework, response: Json) -> Json:
    if "async" not in row["schedule"]:
        return {}
    stale, streams = row.number("staleness"), row["schedule"] == "fully-async"
    reached = max(1, int(framework.batches_ahead * response["max"] / response["mean"]))
    steps = reached if stale is None else math.ceil(stale)
    if steps and row["schedule"] != framework.barrier_at:
        steps += framework.steps_ahead
    found: Json = {"mode": "async", "max_staleness": steps} if steps else {}
    return found | (
        {"old_logprobs": "rollout"} if streams and not framework.recomputes_when_streaming else {}
    )


def _workload(row: Row, facts: Facts, software: Software) -> Json:
    sequences = row.count("sequences_per_step", 0) or row.count("prompts_per_step") * row.count(
        "samples_per_prompt"
    )
    group, (prompt, response) = math.gcd(sequences, row.count("samples_per_prompt", 1)), _means(row)
    longest_prompt = row.number("prompt_tokens_cap") or prompt
    whole_cap = row.number("sequence_tokens_cap")
    cap = row.number("response_tokens_cap") or (
        whole_cap - prompt if whole_cap else _LONGEST_OVER_MEAN * response
    )
    longest = cap if software.pads else row.number("response_tokens_longest") or cap
    has_reference = row.flag("has_reference") or row["reference_s"] or row["logprob_plus_reference_s"]
    return {
        "algorithm": "ppo" if row["critic_model"] else "grpo",
        "engine": "verl-megatron" if software.trainer == MEGATRON else "verl-fsdp",
        "actor": facts.model(row["model"]),
        "critic": facts.model(row["critic_model"]) if row["critic_model"] else None,
        "reference": facts.model(row["model"]) if has_reference else "none",
        "lora": {"rank": rank} if (rank := row.count("lora_rank", 0)) else None,
        "prompts_per_step": sequences // group,
        "responses_per_prompt": group,
        "updates_per_step": math.ceil(sequences / row.count("minibatch_sequences", sequences)),
        "prompt_tokens": {"mean": prompt, "max": math.ceil(max(prompt, longest_prompt))},
        "response_tokens": {"mean": response, "max": math.ceil(max(response, longest))},
    }


def _means(row: Row) -> tuple[float, float]:
    prompt, whole = row.number("prompt_tokens_mean"), row.number("derived_sequence_tokens_mean")
    if response := row.number("response_tokens_mean"):
        return prompt or (max(1, whole - response) if whole else _PROMPT_TOKENS), response
    whole = row.needed("response_tokens_mean", "derived_sequence_tokens_mean")
    prompt = prompt or min(_PROMPT_TOKENS, whole / 2)
    return prompt, whole - prompt


def _pass(row: Row, name: Task, workload: Workload, gpus: list[str], software: Software, lean: int) -> Json:
    """A forward or training task, laid out as the trainer is.

    With `lean` at 1 the choices that are not stated are left open, and at 2 the host may run the optimizer.
    """
    trains, sequence_parallel = KINDS[name] == "train", row.count("train_cp", 1)
    width = row.count("train_tp", 1) * sequence_parallel
    layers = split_evenly(workload.models[name].layers, row.count("train_pp", 1))
    # With no stated size, the least budget of tokens that the frameworks accept: a longest sequence a GPU.
    longest, mean = workload.longest_tokens, workload.mean_tokens
    micro_batch = row.count("micro_batch_sequences", round(sequence_parallel * longest / mean))
    is_open = lean and not row["micro_batch_sequences"]
    found = replicas(gpus, width, layers, workload.sequences, micro_batch=None if is_open else micro_batch)
    expert_parallel = math.gcd(row.count("train_ep", 1), len(found))
    group = max(1, row.count("fsdp_group_gpus", len(gpus)) // width)
    # Where it is not stated, the engine's default.
    recompute = row.flag("recompute") or (not row["recompute"] and software.trainer != MEGATRON)
    for index, replica in enumerate(found):
        replica["recompute"] = None if trains and lean and not row["recompute"] else trains and recompute
        if software.trainer != MEGATRON and expert_parallel == 1:
            replica |= {"sharding": "full", "shard_group": index // group}
        else:
            replica["sharding"] = "optimizer" if trains else "none"
    offload = row.flag("actor_offload") if trains else None
    sizes = {"sequence_parallel": sequence_parallel, "expert_parallel": expert_parallel}
    return task(found, offload=offload, optimizer_on_cpu=None if lean > 1 else False, **sizes)


def _timers(row: Row, workload: Workload) -> dict[Timer, float]:
    timers = {timer: seconds for column, timer in _TIMERS.items() if (seconds := row.number(column))}
    if ("rollout",) not in timers and (seconds := row.number("rollout_phase_s")):
        timers["rollout",] = seconds - timers.get(("weight_move",), 0)
    if row["schedule"] not in ("sync", "async-1-step"):  # where a response's time is not a phase of the step
        timers.pop(("rollout",), None)
    if ("actor_logprob",) in timers or ("reference",) in timers:
        timers.pop(("actor_logprob", "reference"), None)
    return {
        timer: seconds for timer, seconds in timers.items() if set(timer) <= {*workload.models, "weight_move"}
    }
