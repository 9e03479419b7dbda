"""Composes and validates each list of overrides as verl's `main` does, and builds what its workers would."""

import argparse
import json
import sys
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import hydra
import verl
from omegaconf import OmegaConf, open_dict
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass as built
from verl.utils.config import validate_config
from verl.workers.config import HFModelConfig

VERL = Path(verl.__file__).parent
HFModelConfig.__post_init__ = lambda _: None  # which would download the model


def reference(config):
    """Its worker renames these keys before it builds the config."""
    section = config.actor_rollout_ref.ref
    with open_dict(section):
        section.ppo_mini_batch_size = config.actor_rollout_ref.actor.ppo_mini_batch_size
        section.use_dynamic_bsz = section.pop("log_prob_use_dynamic_bsz")
        for name in ("micro_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu"):
            section[f"ppo_{name}"] = section.pop(f"log_prob_{name}")
    return built(section)


def composed_config(words):
    """Of main_ppo, or of an experimental trainer if the words name its config."""
    options = argparse.ArgumentParser()
    options.add_argument("--config-name", "-cn", default="ppo_trainer")
    options.add_argument("--config-path", "-cp")
    given, overrides = options.parse_known_args(words)
    name = given.config_name.strip("'\"").removesuffix(".yaml")
    folder = next(VERL.glob(f"**/config/{name}.yaml")).parent
    # An experimental trainer looks for the rest of its config from verl's parent.
    with chdir(VERL.parent), hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose(name, overrides)


def outcome(words):
    config = composed_config(words)
    validate_config(config, need_reference_policy(config), need_critic(config))
    OmegaConf.resolve(config)
    composed = OmegaConf.to_container(config)

    shared, reward = config.actor_rollout_ref, config.reward.reward_model
    for section in (shared.model, shared.rollout, *[reward.rollout] * reward.enable):
        built(section)
    roles = {"actor": built(shared.actor)}
    if need_reference_policy(config):
        roles["reference"] = reference(config)
    if need_critic(config):
        roles["critic"] = built(config.critic)
    return {"config": composed, "engines": {name: asdict(role.engine) for name, role in roles.items()}}


answers = {}
for name, words in json.loads(Path(sys.argv[2]).read_text()).items():
    try:
        answers[name] = outcome(words)
    except Exception as error:
        answers[name] = {"error": repr(error)}
Path(sys.argv[1]).write_text(json.dumps(answers, default=str))
