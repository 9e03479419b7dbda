"""What verl and its engines demand only after they have started, read from a composed config alone."""

import math
import re
from types import SimpleNamespace
from typing import NamedTuple


class Pass(NamedTuple):
    role: str
    sequences: int  # in all, at one call
    dynamic: bool
    micro_batch: int | None
    tokens: int | None


def tree(value):
    if not isinstance(value, dict):
        return value
    return SimpleNamespace(**{key: tree(entry) for key, entry in value.items()})


def broken_rules(config, engines, models):
    """`engines` are the dataclasses that verl builds for the roles, and `models` the shapes by path."""
    config, engines = tree(config), {role: tree(engine) for role, engine in engines.items()}
    shared, gpus = config.actor_rollout_ref, gpus_of(config.trainer)
    rules = [*_batches(config, engines, gpus), *_servers(config, models), *_asynchrony(config)]
    for role, engine in engines.items():
        model = config.critic.model if role == "critic" else shared.model
        check = _megatron if engine.strategy == "megatron" else _fsdp
        rules += [
            (f"{role}: {rule}", holds) for rule, holds in check(engine, models[model.path], model, gpus)
        ]
    return [rule for rule, holds in rules if not holds]


def gpus_of(pool):
    return pool.nnodes * pool.n_gpus_per_node


def _sequence_parallel(engine):
    megatron = engine.strategy == "megatron"
    return engine.context_parallel_size if megatron else engine.ulysses_sequence_parallel_size


def _replica_gpus(engine):
    megatron = engine.strategy == "megatron"
    model = engine.tensor_model_parallel_size * engine.pipeline_model_parallel_size if megatron else 1
    return model * _sequence_parallel(engine)


def _passes(config, engines):
    shared, critic = config.actor_rollout_ref, config.critic
    actor, samples = shared.actor, shared.rollout.n
    # A separate_async step is made of smaller ones, each of a mini-batch.
    separate = config.trainer.v1.trainer_mode == "separate_async"
    batch = samples * (actor.ppo_mini_batch_size if separate else config.data.train_batch_size)

    def scoring(role, keys):
        sizes = keys.log_prob_micro_batch_size_per_gpu, keys.log_prob_max_token_len_per_gpu
        return Pass(role, batch, keys.log_prob_use_dynamic_bsz, *sizes)

    sizes = actor.ppo_micro_batch_size_per_gpu, actor.ppo_max_token_len_per_gpu
    yield Pass("actor", actor.ppo_mini_batch_size * samples, actor.use_dynamic_bsz, *sizes)
    if not config.algorithm.rollout_correction.bypass_mode:
        yield scoring("actor", shared.rollout)
    if "reference" in engines:
        yield scoring("reference", shared.ref)
    if engine := engines.get("critic"):
        dynamic, tokens = engine.use_dynamic_bsz, getattr(critic, "ppo_infer_max_token_len_per_gpu", 32768)
        mini_batch = critic.ppo_mini_batch_size * samples
        yield Pass("critic", mini_batch, dynamic, engine.micro_batch_size_per_gpu, tokens)
        yield Pass("critic", batch, dynamic, engine.infer_micro_batch_size_per_gpu, tokens)


def _batches(config, engines, gpus):
    data, shared = config.data, config.actor_rollout_ref
    longest, batch = (
        data.max_prompt_length + data.max_response_length,
        data.train_batch_size * shared.rollout.n,
    )
    yield (
        "the actor's passes batch alike",
        shared.actor.use_dynamic_bsz == shared.rollout.log_prob_use_dynamic_bsz,
    )
    for one in _passes(config, engines):
        engine = engines[one.role]
        replicas = gpus // _replica_gpus(engine)
        yield f"{one.role}: replicas fill the pool", gpus % _replica_gpus(engine) == 0
        yield f"{one.role}: the batch needs no padding", batch % math.lcm(replicas, one.sequences) == 0
        if one.dynamic:
            yield f"{one.role}: replicas get equal shares", one.sequences % replicas == 0
            yield f"{one.role}: the longest sequence fits", one.tokens * _sequence_parallel(engine) >= longest
        else:
            yield f"{one.role}: whole micro-batches", one.sequences % (replicas * one.micro_batch) == 0


def _splits_heads(model, parts):
    return model.heads % parts == 0 and (model.kv_heads % parts == 0 or parts % model.kv_heads == 0)


def _fsdp(engine, model, settings, gpus):
    ulysses = engine.ulysses_sequence_parallel_size
    yield "Ulysses splits the heads", _splits_heads(model, ulysses)
    yield "Ulysses has no padding", ulysses == 1 or settings.use_remove_padding
    yield "shards fill the pool", not 0 < engine.fsdp_size < gpus or gpus % engine.fsdp_size == 0


def _megatron(engine, model, _, gpus):
    tensor, stages = engine.tensor_model_parallel_size, engine.pipeline_model_parallel_size
    experts, expert_tensor = engine.expert_model_parallel_size, engine.expert_tensor_parallel_size or tensor
    yield "TP splits the heads", _splits_heads(model, tensor)
    yield "EP splits the experts", (model.experts or 1) % experts == 0
    yield "experts fill the pool", gpus % (experts * expert_tensor * stages) == 0
    yield (
        "no interleaving, whose micro-batches come in groups",
        not engine.virtual_pipeline_model_parallel_size,
    )
    if layout := getattr(engine.override_transformer_config, "pipeline_model_parallel_layout", None):
        layers = [int(count) for count in re.findall(r"t\*(\d+)", layout)]
        yield "the layout has each layer and stage", (sum(layers), len(layers)) == (model.layers, stages)
    else:
        yield "stages split the layers", model.layers % stages == 0


def _servers(config, models):
    shared, reward = config.actor_rollout_ref, config.reward.reward_model
    separate = config.trainer.v1.trainer_mode == "separate_async"
    servers = [("rollout", shared.rollout, shared.model.path, shared.rollout if separate else config.trainer)]
    if reward.enable:
        pool = reward if reward.enable_resource_pool else config.trainer
        servers.append(("reward", reward.rollout, reward.model_path, pool))
    for name, server, path, pool in servers:
        tensor, group = server.tensor_model_parallel_size, pool.n_gpus_per_node
        replica = tensor * server.data_parallel_size
        # Rollout takes the size of a node from its own key, even on the trainer's GPUs.
        node = server.n_gpus_per_node if name == "rollout" else group
        yield f"{name}: replicas fill the pool", gpus_of(pool) % replica == 0
        yield (
            f"{name}: a replica is whole nodes",
            replica <= min(node, group) or replica % node == 0 == group % node,
        )
        yield f"{name}: TP divides a node", server.data_parallel_size == 1 or node % tensor == 0
        yield f"{name}: TP splits the heads", _splits_heads(models[path], tensor)
        yield f"{name}: EP is the whole replica", server.expert_parallel_size in (1, replica)
        yield f"{name}: no pipeline", server.pipeline_model_parallel_size == 1


def _asynchrony(config):
    shared, reward, modes = config.actor_rollout_ref, config.reward.reward_model, config.trainer.v1
    if modes.trainer_mode == "separate_async":
        prompts = modes.separate_async.parameter_sync_step * shared.actor.ppo_mini_batch_size
        yield "one sync a batch", config.data.train_batch_size == prompts
        yield "weights can leave the trainer", shared.rollout.checkpoint_engine.backend != "naive"
        yield "a reward model has its own pool", reward.enable_resource_pool or not reward.enable
