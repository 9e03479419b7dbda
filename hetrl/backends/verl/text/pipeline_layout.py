"""The layers of each of Megatron's pipeline stages, from the several ways to give them."""

import re
from collections.abc import Iterator
from math import gcd

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.legal import around, divisors
from hetrl.backends.verl.role_overrides import layout
from hetrl.backends.verl.text.settings import Settings
from hetrl.errors import InputError
from hetrl.spec.wording import counted, show

_ENDS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_EXTRAS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_REPEAT = re.compile(r"(?:\(([^()]*)\)|([^()*\d]))\*(\d{1,4})")
_LONGEST_LAYOUT = 100_000


def read_layers(
    settings: Settings, section: str, stages: int, layers: int, max_stages: int
) -> tuple[int, ...]:
    """Each stage's layers, from a `megatron` section. The GPUs allow the divisors of `max_stages`."""
    table = f"{section}.{keys.TRANSFORMER}"
    if given := settings.get(f"{table}.{keys.LAYOUT}"):
        return _from_layout(settings, f"{table}.{keys.LAYOUT}", given, stages, layers)
    if stages == 1:
        return ()
    first, last = (settings.optional(f"{table}.{key}") for key in _ENDS)
    if first or last:
        return _from_ends(settings, table, [first] if first else [], [last] if last else [], stages, layers)
    embedding, loss = (settings.flag(f"{table}.{key}") for key in _EXTRAS)
    slots = layers + embedding + loss
    if slots % stages:
        uneven = (
            f", or add +{table}.{keys.LAYOUT}=\"'{layout(_even(layers, stages))}'\""
            if stages < layers and max_stages % stages == 0
            else ""
        )
        settings.notes.broken.append(
            f"{section}.{keys.PIPELINE}={stages} does not divide the model's {slots} layers; "
            f"use {around(stages, divisors(gcd(slots, max_stages)))}{uneven}"
        )
        return _even(layers, stages)
    each = slots // stages
    return (each - embedding, *[each] * (stages - 2), each - loss)


def broken_interleaving(settings: Settings, launch: Launch, mini_batch: int) -> Iterator[str]:
    actor, section = launch.roles["actor"], keys.ROLES["actor"].megatron
    key = f"{section}.virtual_{keys.PIPELINE}"
    if not launch.megatron or (chunks := settings.size(key)) == 1:
        return
    if actor.pipeline == 1:
        yield f"{key}={chunks} needs a pipeline of 2 stages or more; use null"
        return
    plain = not any(settings.peek(f"{section}.{keys.TRANSFORMER}.{name}") for name in (keys.LAYOUT, *_EXTRAS))
    if plain and (common := gcd(*actor.layers)) % chunks:
        yield f"{key}={chunks} does not divide each stage's layers; use {around(chunks, divisors(common))}"
    replicas = max(1, launch.pools["trainer"].gpus // actor.replica_gpus)
    count = mini_batch * launch.workload.responses_per_prompt // replicas // (actor.training.sequences or 1)
    if actor.training.sequences and count % actor.pipeline:
        yield (
            f"{key}={chunks} needs the micro-batches of an update, here {count}, to be a multiple of the "
            f"{actor.pipeline} stages; lower the micro-batch, or use null"
        )


def _even(layers: int, stages: int) -> tuple[int, ...]:
    return tuple(layers // stages + (stage < layers % stages) for stage in range(stages))


def _from_ends(
    settings: Settings, table: str, first: list[int], last: list[int], stages: int, layers: int
) -> tuple[int, ...]:
    middle, left = stages - len(first + last), layers - sum(first + last)
    if left >= middle and (left % middle if middle else left) == 0:
        return (*first, *_even(left, middle), *last)
    even = _even(layers, stages)
    settings.notes.broken.append(
        f"{table}.{_ENDS[0]} and {_ENDS[1]} leave {left} of {layers} layers, which do not divide among "
        f"{counted(middle, 'other stage')}; use {layers - even[-1] * (stages - 1)} and {even[-1]}"
    )
    return even


def _from_layout(settings: Settings, key: str, given: object, stages: int, layers: int) -> tuple[int, ...]:
    if isinstance(given, list):
        chunks = [str(chunk).count("decoder") for chunk in given]
    else:
        chunks = [chunk.count("t") for chunk in _written_out(str(given), key).split("|")]
    if len(chunks) % stages:
        settings.notes.broken.append(
            f"{key} has {counted(len(chunks), 'stage')}, and {keys.PIPELINE} is {stages}; make them agree"
        )
        return _even(layers, stages)
    split = tuple(sum(chunks[stage::stages]) for stage in range(stages))  # interleaved chunks go round
    return () if split == (layers,) else split


def _written_out(given: str, key: str) -> str:
    text = re.sub(r"[\\,\s]", "", given)
    while len(text) < _LONGEST_LAYOUT and (found := _REPEAT.search(text)):
        text = text[: found.start()] + (found[1] or found[2] or "") * int(found[3]) + text[found.end() :]
    if not re.fullmatch(r"[EtmL|]+", text):
        raise InputError(f"{show(given)} is not a layout; write one such as 'Et*10|t*18L'", key)
    return text
