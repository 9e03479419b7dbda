"""The overrides that give a user's launch another layout. Each set is proven by reading the result again."""

import re
from collections.abc import Mapping
from fnmatch import translate
from typing import Any

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Launch, Role
from hetrl.backends.verl.overrides import layout_overrides
from hetrl.backends.verl.quoting import spelt
from hetrl.backends.verl.reading import ParsedLaunch
from hetrl.backends.verl.text.arguments import OVERRIDE
from hetrl.backends.verl.text.known_keys import config_keys
from hetrl.spec.engines import Engine
from hetrl.verl.hook import MODULES_VARIABLE, VARIABLES_KEY, merged, pinning_variables
from hetrl.verl.placement import Placement

Changes = dict[str, Any]
"""Each key's new value. None removes its override."""

LISTED = {
    "Placement": "nnodes n_gpus_per_node enable_resource_pool HETRL_PLACEMENT VERL_USE_EXTERNAL_MODULES "
    "CUDA_DEVICE_ORDER",
    "Parallelism": "*_parallel_size fsdp_size use_distributed_optimizer pipeline_model_parallel_layout "
    "num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split model_engine",
    "Micro-batching": "*use_dynamic_bsz *micro_batch_size *micro_batch_size_per_gpu *max_token_len_per_gpu "
    "max_num_seqs max_num_batched_tokens",
    "Offload": "param_offload grad_offload optimizer_offload offload_policy strategy optimizer_cpu_offload "
    "optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d use_precision_aware_optimizer",
    "Memory": "gpu_memory_utilization max_model_len free_cache_engine enable_gradient_checkpointing "
    "recompute_* use_fused_kernels attn_implementation use_remove_padding",
    "Weight sync": "checkpoint_engine.backend",
}
"""The end of every key that HetRL may change in a launch. docs/verl.md has this list."""

_IS_LISTED = re.compile("|".join(translate(name) for names in LISTED.values() for name in names.split()))
_FOLLOWS_ACTOR = re.compile(rf"\.log_prob_|{keys.REFERENCE}\.|actor\.fsdp_config\.ulysses")
_STAGES = re.compile(r"virtual_pipeline|pipeline_stage\Z|pipeline_split\Z|parallel_layout\Z")


def is_listed(key: str) -> bool:
    return key == keys.BACKEND or bool(_IS_LISTED.match(key.rpartition(".")[2]))


def can_become(reading: ParsedLaunch, target: Launch) -> bool:
    return _gives(reading, _all_changes(reading, target), target) is not None


def changes_to(reading: ParsedLaunch, target: Launch) -> Changes | None:
    """No more than it takes. None if listed keys cannot make it a launch of that layout which starts."""
    changes = _all_changes(reading, target)
    if not (edited := _gives(reading, changes, target)):
        return None
    warnings = {*reading.notes.warnings, *edited.notes.warnings}
    old, new, clashing = (
        _layout(reading, reading.launch),
        _layout(reading, target),
        _clashing(reading, target),
    )
    for key in reversed(list(changes)):
        # A key that is part of the change stays, since verl may need it where our reading does not.
        if key in clashing or (key in new and new[key] != old.get(key) and not _FOLLOWS_ACTOR.search(key)):
            continue
        fewer = {other: value for other, value in changes.items() if other != key}
        if (edited := _gives(reading, fewer, target)) and warnings.issuperset(edited.notes.warnings):
            changes = fewer
    return changes


def on_engine(reading: ParsedLaunch, engine: Engine) -> ParsedLaunch:
    """What is refused in the result is so however it is laid out."""
    target = reading.launch._replace(workload=reading.launch.workload.model_copy(update={"engine": engine}))
    changes = dict.fromkeys(_clashing(reading, target)) | {
        "model_engine": _layout(reading, target)["model_engine"]
    }
    return reading.with_words(edited_words(reading.arguments.words, changes))


def pinning_changes(reading: ParsedLaunch, placement: Placement) -> Changes:
    """The launch's own modules are still loaded."""
    given = reading.settings.given
    modules = given.get(f"{VARIABLES_KEY}.{MODULES_VARIABLE}") or reading.arguments.env.get(MODULES_VARIABLE)
    own = {MODULES_VARIABLE: modules} if isinstance(modules, str) and modules.isprintable() else {}
    variables = {
        f"{VARIABLES_KEY}.{name}": value for name, value in merged(own, pinning_variables(placement)).items()
    }
    return {key: value for key, value in variables.items() if given.get(key) != value}


def override(key: str, value: object) -> str:
    """With ++ for a key that verl's config lacks, which Hydra takes whether or not it is there by now."""
    known = key == "model_engine" or any(
        key in config_keys(megatron, "fully_async") for megatron in (False, True)
    )
    return f"{'' if known else '++'}{key}={spelt(value)}"


def edited_words(words: list[str], changes: Mapping[str, object]) -> list[str]:
    """A changed override stays in its place. Hydra wants them all together, so new ones follow the last."""
    left = {key: override(key, value) for key, value in changes.items() if value is not None}
    edited, end = [], len(words)
    for word in words:
        found = OVERRIDE.fullmatch(word)
        if not found or found[2] not in changes:
            edited.append(word)
        elif found[2] in left:
            edited.append(left.pop(found[2]))
        end = len(edited) if found and (found[1] or found[3] is not None) else end
    return [*edited[:end], *left.values(), *edited[end:]]


def _gives(reading: ParsedLaunch, changes: Changes, target: Launch) -> ParsedLaunch | None:
    edited = reading.with_words(edited_words(reading.arguments.words, changes))
    starts = not (edited.notes.broken or edited.notes.refused)
    return (
        edited
        if starts and edited.launch[1:] == target[1:] and edited.launch.megatron == target.megatron
        else None
    )


def _all_changes(reading: ParsedLaunch, target: Launch) -> Changes:
    typed = reading.settings.as_spelt
    old, new = _layout(reading, reading.launch), _layout(reading, target)
    totals = [key.removesuffix("_per_gpu") for key in new if key.endswith("micro_batch_size_per_gpu")]
    changes = dict.fromkeys([*_clashing(reading, target), *old, *totals]) | new
    return {key: value for key, value in changes.items() if typed.get(key) != value}


def _layout(reading: ParsedLaunch, launch: Launch) -> Changes:
    """Its listed keys, as this launch's trainer names them."""
    layout = {}
    for signed, value in layout_overrides(launch).items():
        key = signed.lstrip("+")
        if reading.schedule.experimental and key in (
            f"{keys.ROLLOUT}.nnodes",
            f"{keys.ROLLOUT}.n_gpus_per_node",
        ):
            key = key.removeprefix("actor_rollout_ref.")
        if is_listed(key):
            layout[key] = value
    return layout


def _clashing(reading: ParsedLaunch, target: Launch) -> list[str]:
    """Listed keys of the launch that verl would refuse, or that belong to a layout which is now gone."""
    known, launch = config_keys(target.megatron, reading.schedule.trainer), reading.launch
    recut = any(_cut(role) != _cut(target.roles[name]) for name, role in launch.roles.items())
    clashing = []
    for typed in reading.settings.typed:
        key, of_a_role = typed.key, typed.key.startswith((keys.ACTOR, keys.REFERENCE, "critic."))
        gone = of_a_role and (launch.megatron != target.megatron or (recut and bool(_STAGES.search(key))))
        # The other engine's keys tell of a forgotten model_engine, which is the user's to mend.
        stale = of_a_role and not (typed.sign or key in known or reading.settings.unread_config)
        stale &= (".fsdp" if target.megatron else ".megatron.") not in key and not key.endswith(
            "model_engine"
        )
        clashing += [key] * (is_listed(key) and (gone or stale))
    return clashing


def _cut(role: Role) -> tuple[object, ...]:
    return role.tensor, role.layers, role.sequence
