"""Writes the keys of verl's configs. For a new verl, give it hetrl/backends/verl/text/config_keys.json."""

import json
import os
import re
import sys
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import hydra
import verl
from omegaconf import DictConfig, OmegaConf

ROOT = Path(verl.__file__).parent


def keys_of(folder, name, *overrides):
    with hydra.initialize_config_dir(str(ROOT / folder / "config"), version_base=None):
        return set(walk(hydra.compose(name, overrides), ""))


def fields_of(engine):
    """Of the dataclass that each section of the actor, its model and its rollout is made into."""
    with hydra.initialize_config_dir(str(ROOT / "trainer/config"), version_base=None):
        config = hydra.compose("ppo_trainer", [f"model_engine={engine}"])
    for key in sorted(walk(config, "")):
        if re.match(r"actor_rollout_ref\.(actor|model|rollout)\b.*_target_$", key):
            names = (field.name for field in fields(hydra.utils.get_class(OmegaConf.select(config, key))))
            yield from (key.replace("_target_", name) for name in names)


def walk(section, prefix):
    """A key with no value, which Hydra lets a + set, ends in ?."""
    for name in section:
        value = OmegaConf.select(section, name, throw_on_resolution_failure=False)
        yield prefix + name + "?" * (value is None)
        if isinstance(value, DictConfig):
            yield from walk(value, f"{prefix}{name}.")


def by_section(keys):
    sections = defaultdict(list)
    for section, _, name in (key.rpartition(".") for key in sorted(keys) if not key.endswith("_target_")):
        sections[section].append(name)
    return {section: " ".join(names) for section, names in sections.items()}


target = Path(sys.argv[1]).absolute()
os.chdir(ROOT.parent)  # the experimental trainers look for verl's config from there
dp, megatron = (keys_of("trainer", "ppo_trainer", f"model_engine={name}") for name in ("dp", "megatron"))
parts = {"common": dp & megatron, "dp": dp - megatron, "megatron": megatron - dp}
for name in ("one_step_off", "fully_async"):
    parts[name] = keys_of(f"experimental/{name}_policy", f"{name}_ppo_trainer") - dp
parts |= {f"{engine} fields": set(fields_of(engine)) for engine in ("dp", "megatron")}
target.write_text(json.dumps({name: by_section(keys) for name, keys in parts.items()}, indent=1) + "\n")
